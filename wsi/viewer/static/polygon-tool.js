// The tool that draws a polygon: a region, an exclusion or a compartment.
/** @import { SlidePage } from "./slide.js" */
import { saveCorrection } from "./api.js";
import { createButton, createElement } from "./dom.js";
import { discardActions, recordAction } from "./undo.js";
import { PREVIEW_STYLE, toLatLng } from "./viewport.js";

/**
 * @typedef {object} PolygonOptions
 * @property {"region" | "compartment"} kind
 * @property {string} instructions
 * @property {() => string[]} [listClasses] The suggested classes. Omit it to draw an exclusion.
 */

const UNSAVED_WARNING = "The polygon is not saved. Press Enter to save it, or Esc to discard it.";
const MAX_CLASS_BUTTONS = 9;

/** @type {Record<string, string>} The class that was last drawn, by kind. */
const lastClasses = {};

/**
 * Create a text box for a class, with a button and a digit key for each of `initialClasses`.
 * @param {string[]} initialClasses
 * @param {string} initialClass
 */
function createClassPicker(initialClasses, initialClass) {
  const input = createElement("input.short", { ariaLabel: "Class", maxLength: 200 });
  const label = createElement("label", "Class ", input);
  /** @type {Map<string, HTMLButtonElement>} By class, in the order of the digit keys. */
  const buttons = new Map();

  function updateButtons() {
    for (const [name, button] of buttons) {
      button.ariaPressed = String(name === input.value.trim());
      button.hidden = buttons.size < 2;
    }
  }

  /** @param {string} name */
  function selectClass(name) {
    input.value = name;
    updateButtons();
  }

  /**
   * Add the missing buttons for `classes`. They come last, so that no key changes its meaning.
   * @param {string[]} classes
   */
  function addClasses(classes) {
    for (const name of classes) {
      if (buttons.has(name) || buttons.size === MAX_CLASS_BUTTONS) continue;
      const button = createButton("", name, () => selectClass(name), String(buttons.size + 1));
      buttons.set(name, button);
      label.before(button);
    }
    updateButtons();
  }

  const element = createElement("span.form.classes", label);
  input.oninput = updateButtons;
  input.value = initialClass;
  addClasses(initialClasses);
  /** @param {string} key */
  const findClass = (key) => [...buttons.keys()][Number(key) - 1];
  return { input, element, selectClass, addClasses, findClass };
}

/** @param {SlidePage} page @param {PolygonOptions} options @returns {Tool} */
export function createPolygonTool(page, { kind, instructions, listClasses }) {
  /** @type {Point[]} */
  let points = [];
  const polygon = L.polygon([], PREVIEW_STYLE).addTo(page.previewLayer);
  const classes = listClasses?.();
  const picker = classes && createClassPicker(classes, lastClasses[kind] ?? classes[0]);

  /** @param {Point[]} newPoints */
  function showPoints(newPoints) {
    points = newPoints;
    polygon.setLatLngs(points.map(toLatLng));
  }

  /** @param {Point[]} newPoints @param {string} description */
  function editPoints(newPoints, description) {
    const previousPoints = points;
    recordAction({ description, scope: polygon, revert: () => showPoints(previousPoints) });
    showPoints(newPoints);
  }

  async function savePolygon() {
    if (points.length < 3) throw new Error("Click at least three corners first.");
    const drawing = { kind, label: picker ? picker.input.value.trim() : null, points };
    const { name: slide, image_version: version } = page.details;
    const description = picker ? `${kind} ${drawing.label} drawn` : "exclusion drawn";
    // A click during the request starts the next polygon.
    discardActions(polygon);
    showPoints([]);
    await saveCorrection("draw", { slide, version, drawing }, description).catch((error) => {
      editPoints(drawing.points, "unsaved polygon");
      throw error;
    });
    if (drawing.label) lastClasses[kind] = drawing.label;
  }

  picker?.input.addEventListener("keydown", ({ key }) => {
    if (key !== "Enter") return;
    picker.input.blur();
    if (points.length >= 3) savePolygon();
  });
  return {
    hint: [picker?.element, instructions, createButton(".primary", "Finish", savePolygon, "Enter")],
    handleClick: (point) => editPoints([...points, point], "corner added"),
    handleMove(point) {
      if (points.length) polygon.setLatLngs([...points, point].map(toLatLng));
    },
    handleKey(key) {
      const className = picker?.findClass(key);
      if (className) picker?.selectClass(className);
      else if (key === "Enter") savePolygon();
      else if (key === "Backspace" && points.length)
        editPoints(points.slice(0, -1), "corner removed");
      else return false;
      return true;
    },
    getUnsavedWarning: () => (points.length >= 3 ? UNSAVED_WARNING : undefined),
    refresh: () => picker?.addClasses(listClasses?.() ?? []),
    finish: savePolygon,
    dispose: () => discardActions(polygon),
  };
}
