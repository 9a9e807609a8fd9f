// The page for marking objects in counting frames. It loads no results, so the reviewer is blinded.
import { fetchData, submitEntry } from "./api.js";
import { flushViews } from "./blinding.js";
import { containsPoint, drawCountingFrame, drawMarks } from "./counting-frame.js";
import {
  buildPageUrl,
  createButton,
  createDefinitionList,
  createElement,
  getErrorMessage,
  setChildren,
  showToast,
  updateUrlState,
} from "./dom.js";
import { flushDrafts, storeDraft } from "./drafts.js";
import { isRepeatedClick } from "./input.js";
import { getReviewerName, showReviewerPrompt } from "./reviewer.js";
import { discardActions, recordAction } from "./undo.js";
import { createBounds, SlideViewport, toPoint } from "./viewport.js";

// A click within this many screen pixels of a mark removes the mark.
const MARK_TOLERANCE_PX = 9;
/** @type {Definition[]} */
const SHORTCUTS = [
  ["Click", "Add or remove a mark"],
  ["Enter", "Save and continue"],
  ["Ctrl+Z", "Undo the last click"],
];

/** @param {CountingField} field */
function getPoints({ draft_points, saved_points }) {
  return draft_points ?? saved_points ?? [];
}

/** @param {CountingField} field */
function isSaved(field) {
  return JSON.stringify(field.saved_points) === JSON.stringify(getPoints(field));
}

/**
 * Return the index of the first unsaved field from `start`, wrapping around, or undefined.
 * @param {CountingField[]} fields
 * @param {number} start
 */
function findUnsavedIndex(fields, start) {
  return fields
    .map((_, offset) => (start + offset) % fields.length)
    .find((index) => !isSaved(fields[index]));
}

/** @param {ValidationSample} sample @param {CountingField} field */
function createInstructions({ rule }, { is_blind, unanalyzed_rings }) {
  return [
    createElement("p", rule),
    createElement(
      "p",
      "Mark every object that is fully or partly inside the frame, unless it touches the ",
      createElement("b.error", "red line"),
      ". Click the part that is inside.",
      unanalyzed_rings.length > 0 && " Ignore objects whose centre is in the grey area.",
    ),
    !is_blind &&
      createElement(
        "p.notice.warning",
        "You have seen the automatic result of this field. Marks that you save now are not blind.",
      ),
  ];
}

/** @implements {Page} */
class CountingPage {
  dependsOnReviewer = true;
  viewportArea = createElement("div.viewport-area");
  sidebar = createElement("aside");
  markLayer = L.layerGroup();
  fieldIndex = 0;
  isSaving = false;
  isConfirmingEmpty = false;
  /** @type {SlideViewport | undefined} */
  viewport;

  /** @param {HTMLElement} main @param {{ id: string, who: string }} query @param {ValidationSample} sample */
  constructor(main, query, sample) {
    this.query = query;
    this.sample = sample;
    setChildren(main, createElement("div.split-view", this.viewportArea, this.sidebar));
  }

  get field() {
    return this.sample.fields[this.fieldIndex];
  }

  /** @returns {MarksRequest} */
  buildRequest() {
    const { query, fieldIndex, field } = this;
    return { ...query, frame: fieldIndex, version: field.version, points: getPoints(field) };
  }

  /** @param {number} index */
  async openField(index) {
    if (!this.sidebar.isConnected) return;
    const container = createElement("div.viewport.crosshair.counting");
    this.dispose();
    this.fieldIndex = index;
    this.isConfirmingEmpty = false;
    discardActions();
    updateUrlState({ field: index + 1 });
    setChildren(this.viewportArea, container);
    try {
      const viewport = await SlideViewport.open(container, this.field.slide);
      if (!container.isConnected) return viewport.close();
      this.showField(viewport);
    } catch (error) {
      container.replaceWith(createElement("p.notice.error", getErrorMessage(error)));
    }
    this.render();
  }

  /** @param {SlideViewport} viewport */
  showField(viewport) {
    const { map } = viewport;
    this.viewport = viewport;
    viewport.fitBounds(createBounds(...this.field.box).pad(0.12));
    drawCountingFrame(map, this.field);
    this.markLayer = L.layerGroup().addTo(map);
    map.doubleClickZoom.disable();
    map.on("click", ({ latlng, originalEvent }) => {
      if (!isRepeatedClick(originalEvent)) this.toggleMark(toPoint(latlng), map.getZoom());
    });
  }

  /** @param {Point} point @param {number} zoom */
  toggleMark([x, y], zoom) {
    if (this.isSaving) return;
    const points = getPoints(this.field);
    const distances = points.map((mark) => Math.hypot(mark[0] - x, mark[1] - y));
    const minDistance = Math.min(...distances);
    const isRemoval = minDistance <= MARK_TOLERANCE_PX / 2 ** zoom;
    if (!isRemoval && !containsPoint(this.field.markable_rings, [x, y])) {
      return showToast("Not marked: this point is outside the counting frame.", true);
    }
    const description = isRemoval ? "mark removed" : "mark added";
    recordAction({ description, revert: () => this.setPoints(points) });
    this.setPoints(
      isRemoval ? points.toSpliced(distances.indexOf(minDistance), 1) : [...points, [x, y]],
    );
  }

  /** @param {Point[]} points */
  setPoints(points) {
    this.field.draft_points = points;
    this.isConfirmingEmpty = false;
    storeDraft(this.buildRequest(), this.field.draft_version);
    this.render();
  }

  render() {
    const { fieldIndex, field, sample } = this;
    const { fields } = sample;
    drawMarks(this.markLayer, getPoints(field));
    setChildren(
      this.sidebar,
      createElement(
        "section",
        createElement(
          "div.row",
          createElement("span.muted.position", `Field ${fieldIndex + 1} of ${fields.length}`),
          createElement("span.spacer"),
          fieldIndex > 0 && createButton("", "Previous", () => this.openField(fieldIndex - 1)),
          fieldIndex + 1 < fields.length &&
            createButton("", "Next", () => this.openField(fieldIndex + 1)),
        ),
        createElement("progress", { max: fields.length, value: fields.filter(isSaved).length }),
        createElement(
          "div.row",
          createElement("h1", `${getPoints(field).length} marked`),
          isSaved(field)
            ? createElement("span.badge.reviewed", "saved")
            : field.draft_points && createElement("span.badge.to-review", "draft"),
        ),
        createInstructions(sample, field),
        this.viewport && this.createSaveControls(),
      ),
      createElement("section", createElement("h2", "Shortcuts"), createDefinitionList(SHORTCUTS)),
    );
  }

  createSaveControls() {
    if (!this.isConfirmingEmpty) {
      return createButton(".primary", "Save field", () => this.requestSave(), "Enter");
    }
    return [
      createElement("p.notice.warning", "Nothing is marked. Is this field empty?"),
      createButton("", "Save as empty", () => this.saveField(), "0"),
    ];
  }

  async requestSave() {
    if (getPoints(this.field).length || isSaved(this.field)) return this.saveField();
    this.isConfirmingEmpty = true;
    this.render();
  }

  async saveField() {
    if (this.isSaving || !this.viewport) return;
    const { query, fieldIndex, field } = this;
    const request = this.buildRequest();
    this.isSaving = true;
    this.sidebar.inert = true;
    discardActions();
    try {
      await flushDrafts();
      if (!isSaved(field)) await submitEntry("mark", request);
      this.sample = await fetchData("sample", query);
      const nextIndex = findUnsavedIndex(this.sample.fields, fieldIndex + 1);
      if (nextIndex !== undefined) await this.openField(nextIndex);
      else if (this.sidebar.isConnected) {
        location.hash = buildPageUrl("agreement", { id: query.id, observer: query.who });
      }
    } finally {
      this.isSaving = false;
      this.sidebar.inert = false;
    }
  }

  /** @param {string} key */
  handleKey(key) {
    if (this.isSaving || !this.viewport) return false;
    if (key === "Enter") this.requestSave();
    // A different key confirms, so that a repeated Enter cannot save a field that was not seen.
    else if (key === "0" && this.isConfirmingEmpty) this.saveField();
    else return false;
    return true;
  }

  dispose() {
    this.viewport?.close();
    this.viewport = undefined;
  }
}

/** @type {PageOpener} */
export async function openCountingPage(main, { id, field }) {
  const query = { id, who: getReviewerName() };
  if (!query.who) return showReviewerPrompt(main);
  await Promise.all([flushDrafts(), flushViews()]);
  const sample = await fetchData("sample", query);
  const page = new CountingPage(main, query, sample);
  const requestedIndex = Number(field) - 1;
  const defaultIndex = findUnsavedIndex(sample.fields, 0) ?? 0;
  await page.openField(sample.fields[requestedIndex] ? requestedIndex : defaultIndex);
  return page;
}
