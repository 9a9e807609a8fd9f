// Lists of corrections with their states and their Undo or Restore buttons.
import { fetchData, saveCorrection } from "./api.js";
import { buildPageUrl, createButton, createElement, createTable, setChildren } from "./dom.js";
import { formatUnitName } from "./review-card.js";

const MAX_SIDEBAR_ENTRIES = 30;
const HEADINGS = ["Slide", "Core or region", "Correction", "State", "Reviewer", "Time", ""];
/** @type {Record<string, string>} */
const BADGE_CLASSES = {
  applied: "reviewed",
  waiting: "waiting",
  inapplicable: "to-review",
  damaged: "failed",
};

/** @param {CorrectionRow} row */
function createStateBadge({ state }) {
  return createElement(`span.badge.${BADGE_CLASSES[state] ?? "inactive"}`, state);
}

/** @param {CorrectionRow} row */
function formatTime({ when }) {
  return when ? new Date(when).toLocaleString([], { dateStyle: "medium", timeStyle: "short" }) : "";
}

/** @param {CorrectionRow} row */
function needsAttention({ state }) {
  return state === "inapplicable" || state === "damaged";
}

/** @param {CorrectionRow} row */
function createUndoButton({ id, state, correction }) {
  const restore = state === "undone";
  const description = `${correction} ${restore ? "restored" : "undone"}`;
  const toggleCorrection = () => saveCorrection("undo", { ids: [id], restore }, description);
  return id && createButton(".small", restore ? "Restore" : "Undo", toggleCorrection);
}

/**
 * Return the URL of the slide page, centered on the correction.
 * @param {CorrectionRow} row
 */
function buildCorrectionUrl({ slide, core, x, y, kind }) {
  if (core) return buildPageUrl("slide", { slide, core });
  return buildPageUrl("slide", { slide, x, y, zoom: x && (kind === "vessel" ? 0 : -2) });
}

/**
 * Create the sidebar entries of a slide's most recent corrections, newest first.
 * @param {CorrectionRow[]} rows
 */
export function createCorrectionEntries(rows) {
  return rows
    .toReversed()
    .slice(0, MAX_SIDEBAR_ENTRIES)
    .map((row) =>
      createElement(
        "div.entry",
        createElement(
          "div.row",
          createElement("span", `${formatUnitName(row)} ${row.correction}`),
          createElement("span.spacer"),
          createStateBadge(row),
          createUndoButton(row),
        ),
        createElement(
          "div.note",
          [row.who, formatTime(row), row.reason].filter(Boolean).join(" · "),
        ),
      ),
    );
}

/** @param {CorrectionRow} row @returns {Child[]} */
function createTableCells(row) {
  return [
    row.slide && createElement("a", { href: buildCorrectionUrl(row) }, row.slide),
    [
      formatUnitName(row),
      row.original_core &&
        row.original_core !== row.core &&
        createElement("div.note", `named ${row.original_core} at the time`),
    ],
    [row.correction, row.note && createElement("div.note", row.note)],
    [
      createStateBadge(row),
      row.reason && createElement("div.note", { title: row.reason }, row.reason),
    ],
    row.who,
    formatTime(row),
    createUndoButton(row),
  ];
}

/** @type {PageOpener} */
export async function openCorrectionsPage(main) {
  async function refresh() {
    const rows = (await fetchData("corrections")).toReversed();
    rows.sort((a, b) => Number(needsAttention(b)) - Number(needsAttention(a)));
    const subtitle = rows.length
      ? "Corrections are never deleted. This list is also in corrections.csv."
      : "There are no corrections yet.";
    const titleBar = createElement(
      "div.title-bar",
      createElement("h1", "Corrections"),
      createElement("span.muted", subtitle),
    );
    const table =
      rows.length > 0 &&
      createElement("div.panel", createTable(HEADINGS, rows.map(createTableCells)));
    setChildren(main, createElement("div.page", titleBar, table));
  }
  await refresh();
  return { refresh };
}
