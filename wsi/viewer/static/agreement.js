// The page that compares a reviewer's marks with the automatic counts.
import { buildApiUrl, fetchData } from "./api.js";
import { recordResultsView } from "./blinding.js";
import {
  buildPageUrl,
  createDownloadLink,
  createElement,
  createTable,
  formatValue,
  setChildren,
} from "./dom.js";
import { getReviewerName, showReviewerPrompt } from "./reviewer.js";

/** @type {[column: CountColumn, heading: string][]} */
const COUNT_COLUMNS = [
  ["n_marked", "Marked"],
  ["n_marked_and_found", "Marked and matched"],
  ["n_found", "Detected"],
  ["n_found_and_marked", "Detected and matched"],
];

/** @param {Agreement["metrics"][number]} metric */
function createMetricCard([name, value, interval, intervalLabel]) {
  return createElement(
    "div.panel.metric",
    createElement("span.muted", name),
    createElement("b", value),
    interval && createElement("span.muted", `${intervalLabel} ${interval}`),
  );
}

/** @param {FieldCounts} counts @returns {Child[]} */
function createFieldCells(counts) {
  const { field, slide, left, top, right, bottom } = counts;
  const view = {
    slide,
    x: (left + right) / 2,
    y: (top + bottom) / 2,
    zoom: Math.log2(600 / (right - left)),
  };
  return [
    createElement("a", { href: buildPageUrl("slide", view) }, field),
    [slide, !counts.is_blind && createElement("div.note", "not blind")],
    ...COUNT_COLUMNS.map(([column]) => formatValue(counts[column])),
  ];
}

/** @param {FieldCounts[]} counts */
function createCountTable(counts) {
  const totals = COUNT_COLUMNS.map(([column]) => counts.reduce((sum, row) => sum + row[column], 0));
  const headings = ["Field", "Slide", ...COUNT_COLUMNS.map(([, heading]) => heading)];
  const totalCells = ["Total", "", ...totals].map((cell) => createElement("b", formatValue(cell)));
  const [marked, recalled, detected, confirmed] = totals.map(formatValue);
  return [
    createElement(
      "div.panel",
      createTable(headings, [...counts.map(createFieldCells), totalCells]),
    ),
    createElement(
      "p.muted.formula",
      `Precision is ${confirmed} / ${detected}, and recall is ${recalled} / ${marked}. `,
      "The numerators differ if a mark matches an outline that the counting rule excludes.",
    ),
  ];
}

/** @param {Agreement} agreement */
function createOmissionNotice({ counts, omitted }) {
  const items = [...Map.groupBy(omitted, ([, reason]) => reason)].map(([reason, fields]) =>
    createElement(
      "li",
      `Field${fields.length > 1 ? "s" : ""} ${fields.map(([field]) => field).join(", ")}: ${reason}`,
    ),
  );
  return createElement(
    "div.notice.warning",
    `${omitted.length} of ${omitted.length + counts.length} fields are left out. `,
    "The sample represents the tissue only if all fields are included.",
    createElement("ul", items),
  );
}

/** @param {HTMLElement} main @param {{ id: string, who: string }} query @param {Agreement} agreement */
function renderAgreement(main, query, agreement) {
  const { table, counts, metrics, paragraph, omitted } = agreement;
  // A browser reuses the image of an identical URL, although the counts may have changed.
  const plotUrl = buildApiUrl("plot", { ...query, nonce: Date.now() });
  const hasCounts = counts.length > 0;
  const plot = createElement("img", { alt: "Bland–Altman plot" });
  if (hasCounts) plot.src = plotUrl;
  setChildren(
    main,
    createElement(
      "div.page.narrow",
      createElement(
        "div.title-bar",
        createElement("h1", `Detected ${table} compared with ${query.who}'s marks`),
        createElement("span.spacer"),
        hasCounts && [
          createDownloadLink("Plot as SVG", plotUrl, "bland-altman.svg"),
          createDownloadLink("Counts as CSV", buildApiUrl("counts", query), "counts.csv"),
        ],
      ),
      omitted.length > 0 && createOmissionNotice(agreement),
      hasCounts && [
        createElement("div.metrics", metrics.map(createMetricCard)),
        createElement(
          "div.metrics",
          createElement("div.panel.plot", plot),
          createElement("p.panel.paragraph", paragraph),
        ),
        createCountTable(counts),
      ],
    ),
  );
}

/** @type {PageOpener} */
export async function openAgreementPage(main, { id, observer }) {
  if (!getReviewerName()) return showReviewerPrompt(main);
  await recordResultsView({ id });
  const query = { id, who: observer };
  let renderedJson = "";

  async function refresh() {
    const agreement = await fetchData("agreement", query);
    if (JSON.stringify(agreement) !== renderedJson) renderAgreement(main, query, agreement);
    renderedJson = JSON.stringify(agreement);
  }

  await refresh();
  return { refresh, dependsOnReviewer: true };
}
