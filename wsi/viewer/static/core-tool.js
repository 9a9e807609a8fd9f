// The tool that moves, resizes, renames and adds TMA cores.
/** @import { SlidePage } from "./slide.js" */
import { saveCorrection } from "./api.js";
import { findCoreAt } from "./cores.js";
import { createElement, createForm, setChildren } from "./dom.js";
import { discardActions, recordAction } from "./undo.js";
import { PREVIEW_STYLE, toLatLng, toPoint } from "./viewport.js";

const INSTRUCTIONS = "Click a core to move or rename it, or click an empty area to add a core.";

/** @param {Record<string, Core>} cores */
function computeMedianDiameter(cores) {
  const diameters = Object.values(cores)
    .map((core) => core.diameter_px)
    .sort((a, b) => a - b);
  return diameters[Math.floor(diameters.length / 2)];
}

/** @param {L.LayerGroup} layer @param {Core} core */
function addDraggableCircle(layer, { x, y, diameter_px }) {
  const circle = L.circle(toLatLng([x, y]), { radius: diameter_px / 2, ...PREVIEW_STYLE });
  const handle = L.marker(circle.getLatLng(), {
    draggable: true,
    icon: L.divIcon({ className: "handle", iconSize: [22, 22] }),
  });
  handle.on("drag", () => circle.setLatLng(handle.getLatLng()));
  layer.addLayer(circle).addLayer(handle);
  return circle;
}

/** @param {SlidePage} page @returns {Tool} */
export function createCoreTool(page) {
  const hint = createElement("div", INSTRUCTIONS);

  function cancelEdit() {
    page.previewLayer.clearLayers();
    discardActions(hint);
    setChildren(hint, INSTRUCTIONS);
  }

  /** @param {Point} point */
  function editCoreAt(point) {
    // The edit refers to the cores as they are displayed now, even if they are refreshed later.
    const { name: slide, cores, cores_version: version } = page.details;
    const existingName = findCoreAt(cores, point);
    const core = existingName
      ? cores[existingName]
      : { x: point[0], y: point[1], diameter_px: computeMedianDiameter(cores) };
    const umPerPx = page.viewport.mpp ?? 1;
    cancelEdit();
    recordAction({ description: "unsaved core edit", scope: hint, revert: cancelEdit });
    const circle = addDraggableCircle(page.previewLayer, core);
    const nameInput = createElement("input.short", {
      ariaLabel: "Name",
      value: existingName ?? "",
      placeholder: "B7",
      required: true,
    });
    const diameterInput = createElement("input.short", {
      ariaLabel: "Diameter",
      type: "number",
      min: "1",
      step: "any",
      required: true,
      value: String(Math.round(core.diameter_px * umPerPx)),
    });
    diameterInput.oninput = () => {
      const diameterUm = diameterInput.valueAsNumber;
      if (diameterUm > 0) circle.setRadius(diameterUm / umPerPx / 2);
    };

    async function saveCore() {
      const edit = {
        was_at: existingName ? [core.x, core.y] : null,
        name: nameInput.value.trim(),
        at: toPoint(circle.getLatLng()),
        diameter_px: 2 * circle.getRadius(),
      };
      await saveCorrection("place_core", { slide, version, edit }, `core ${edit.name} placed`);
      if (page.previewLayer.hasLayer(circle)) cancelEdit();
    }

    setChildren(
      hint,
      createForm(
        ".form",
        saveCore,
        "Save",
        createElement("label", "Name ", nameInput),
        createElement("label", "Diameter ", diameterInput, page.viewport.mpp ? " µm" : " px"),
        "Drag the centre to move the core. If another core has this name, the two swap names.",
      ),
    );
  }

  return {
    hint,
    handleClick: editCoreAt,
    handleKey(key) {
      if (key === "Enter") hint.querySelector("form")?.requestSubmit();
      return key === "Enter";
    },
    dispose: cancelEdit,
  };
}
