// The correction tools of the slide page.
/** @import { SlidePage } from "./slide.js" */
import { saveCorrection } from "./api.js";
import { createCoreTool } from "./core-tool.js";
import { createPolygonTool } from "./polygon-tool.js";

/**
 * @typedef {object} ToolDefinition
 * @property {string} name
 * @property {string} key The keyboard shortcut.
 * @property {EditKind} kind The kind of correction that the tool saves.
 * @property {(page: SlidePage) => Tool} create
 */

/** @param {SlidePage} page */
function createRegionTool(page) {
  return createPolygonTool(page, {
    kind: "region",
    instructions:
      "Click the corners of the area to analyse. If a slide has regions, only they are analysed.",
    listClasses: () => (page.details.classes.length ? page.details.classes : ["Tumor"]),
  });
}

/** @param {SlidePage} page */
function createExclusionTool(page) {
  const instructions = "Click the corners of the area to exclude.";
  return createPolygonTool(page, { kind: "region", instructions });
}

/** @param {SlidePage} page */
function createCompartmentTool(page) {
  return createPolygonTool(page, {
    kind: "compartment",
    instructions: "Click the corners.",
    listClasses: () => page.details.compartment_classes,
  });
}

/** @param {SlidePage} page @param {boolean} add @returns {Tool} */
function createVesselTool(page, add) {
  return {
    hint: add ? "Click each vessel that was missed." : "Click each outline that is not a vessel.",
    handleClick(at) {
      const { name: slide, image_version: version } = page.details;
      const description = `vessel ${add ? "added" : "removed"}`;
      saveCorrection("edit_vessel", { slide, version, add, at }, description);
    },
  };
}

/** @type {ToolDefinition[]} */
export const TOOLS = [
  { name: "Region", key: "r", kind: "region", create: createRegionTool },
  { name: "Exclude", key: "e", kind: "region", create: createExclusionTool },
  { name: "Compartment", key: "t", kind: "compartment", create: createCompartmentTool },
  { name: "Add vessel", key: "a", kind: "vessel", create: (page) => createVesselTool(page, true) },
  {
    name: "Remove vessel",
    key: "d",
    kind: "vessel",
    create: (page) => createVesselTool(page, false),
  },
  { name: "Core", key: "c", kind: "core", create: createCoreTool },
];
