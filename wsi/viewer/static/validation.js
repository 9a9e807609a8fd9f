// The page that lists the validation samples and creates new ones.
import { fetchData, submitEntry } from "./api.js";
import {
  buildPageUrl,
  createElement,
  createForm,
  createSelect,
  createTable,
  setChildren,
} from "./dom.js";
import { getReviewerName } from "./reviewer.js";

/** @param {string[]} names @returns {SelectOption[]} */
function toSelectOptions(names) {
  return names.map((name) => [name, name]);
}

/** @param {SampleIndex["countable"]} countableTables */
function createSampleForm(countableTables) {
  const tableNames = Object.keys(countableTables);
  let table = tableNames[0];
  let slide = "";
  const countInput = createElement("input.short", {
    type: "number",
    required: true,
    min: "1",
    value: "20",
  });
  const sideInput = createElement("input.short", { type: "number", required: true, step: "any" });
  const slideMenu = createElement("span");

  /** @param {string} name */
  function selectTable(name) {
    const { side_um, slides } = countableTables[name];
    table = name;
    slide = "";
    sideInput.valueAsNumber = side_um;
    /** @type {SelectOption[]} */
    const options = [["", `All ${slides.length}`], ...toSelectOptions(slides)];
    setChildren(
      slideMenu,
      createSelect("Slides", options, "", (value) => {
        slide = value;
      }),
    );
  }

  async function createSample() {
    const [id] = await submitEntry("new_sample", {
      table,
      count: countInput.valueAsNumber,
      side_um: sideInput.valueAsNumber,
      slide,
    });
    location.hash = buildPageUrl("count", { id });
  }

  selectTable(table);
  return createForm(
    ".panel.form",
    createSample,
    "Sample fields",
    createElement(
      "label",
      "Count ",
      createSelect("Objects", toSelectOptions(tableNames), table, selectTable),
    ),
    createElement("label", "Fields ", countInput),
    createElement("label", "Side, µm ", sideInput),
    createElement("label", "Slides ", slideMenu),
  );
}

/** @type {PageOpener} */
export async function openValidationPage(main) {
  const { countable, samples } = await fetchData("samples");
  const rows = samples
    .toReversed()
    .map(({ id, table, side_um, field_count, marked_counts, when }) => [
      `${field_count} fields of ${table}, ${side_um} µm`,
      new Date(when).toLocaleDateString([], { dateStyle: "medium" }),
      Object.entries(marked_counts).map(([observer, count]) =>
        createElement(
          "div",
          createElement("a", { href: buildPageUrl("agreement", { id, observer }) }, observer),
          ` marked ${count}`,
        ),
      ),
      createElement(
        "a.button",
        { href: buildPageUrl("count", { id }) },
        marked_counts[getReviewerName()] ? "Continue marking" : "Start marking",
      ),
    ]);
  setChildren(
    main,
    createElement(
      "div.page.narrow",
      createElement("div.title-bar", createElement("h1", "Validation")),
      createElement(
        "p",
        "Fields are sampled at random, evenly over the tissue. You mark the objects in each field while the automatic result is hidden. You then get precision, recall, ICC and a Bland–Altman plot. Marks that you save after seeing a field's counts or outlines are reported as not blind.",
      ),
      Object.keys(countable).length
        ? createSampleForm(countable)
        : createElement("p.notice", "Validation needs a finished run of wsi mvd or wsi nuclei."),
      rows.length > 0 &&
        createElement("div.panel", createTable(["Sample", "Created", "Results", ""], rows)),
    ),
  );
  return {};
}
