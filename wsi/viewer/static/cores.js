// The layer that draws the cores of a TMA as labeled circles.
/** @import { SlideViewport } from "./viewport.js" */
import { createElement } from "./dom.js";
import { describeState } from "./review-card.js";
import { createBounds, toLatLng } from "./viewport.js";

// Labels are hidden if the largest core is narrower than this on the screen.
const MIN_LABELED_DIAMETER_PX = 46;
const PENDING_COLOR = "#7b8698";
/** @type {[UnitState, string][]} If the analyses of a core differ, the first state applies. */
const CORE_COLORS = [
  ["to-review", "#e59500"],
  ["failed", "#b3212d"],
  ["waiting", PENDING_COLOR],
  ["reviewed", "#14935a"],
  ["done", "#2858dc"],
];

/**
 * Return the bounds of the core `name` with a margin, or undefined if there is no such core.
 * @param {Record<string, Core>} cores
 * @param {string | null | undefined} name
 */
export function getCoreBounds(cores, name) {
  const core = name ? cores[name] : undefined;
  if (!core) return undefined;
  const radius = 0.56 * core.diameter_px;
  return createBounds(core.x - radius, core.y - radius, core.x + radius, core.y + radius);
}

/**
 * Return the name of the core that contains a point, preferring tissue and then the nearest center.
 * @param {Record<string, Core>} cores
 * @param {Point} point
 */
export function findCoreAt(cores, [x, y]) {
  /** @param {Core} core */
  const getDistance = (core) => Math.hypot(core.x - x, core.y - y);
  const candidates = Object.entries(cores)
    .filter(([, core]) => getDistance(core) <= core.diameter_px / 2)
    .sort(([, first], [, second]) => getDistance(first) - getDistance(second));
  return (candidates.find(([, core]) => !core.missing) ?? candidates.at(0))?.[0];
}

/** @param {ReviewUnit[]} units The units of one core. */
function getCoreColor(units) {
  const states = units.map((unit) => describeState(unit).state);
  return CORE_COLORS.find(([state]) => states.includes(state))?.[1] ?? PENDING_COLOR;
}

export class CoreLayer {
  group = L.layerGroup();
  maxDiameterPx = Number.NaN;

  /** @param {SlideViewport} viewport */
  constructor(viewport) {
    this.viewport = viewport;
    viewport.map.on("zoomend", () => this.updateLabelVisibility());
  }

  /** @param {SlideDetails} details @param {string | null | undefined} selectedCore */
  render({ cores, units }, selectedCore) {
    this.group.clearLayers();
    this.maxDiameterPx = Math.max(0, ...Object.values(cores).map((core) => core.diameter_px));
    for (const [name, core] of Object.entries(cores)) {
      const coreUnits = units.filter((unit) => unit.core === name);
      const radius = core.diameter_px / 2;
      L.circle(toLatLng([core.x, core.y]), {
        radius,
        color: getCoreColor(coreUnits),
        weight: name === selectedCore ? 4 : 1.5,
        dashArray: core.missing ? "4 4" : undefined,
        className: "core-outline",
        fill: false,
        interactive: false,
      }).addTo(this.group);
      const scoredUnit = coreUnits.find((unit) => unit.proposal || unit.status === "rejected");
      const score = scoredUnit && ` ${describeState(scoredUnit).label}`;
      const html = createElement("span", createElement("b", name), score);
      const icon = L.divIcon({ html, className: "core-label", iconSize: [120, 20] });
      L.marker(toLatLng([core.x, core.y - radius]), {
        icon,
        interactive: false,
        keyboard: false,
      }).addTo(this.group);
    }
    this.updateLabelVisibility();
  }

  updateLabelVisibility() {
    const { map, container } = this.viewport;
    const screenDiameterPx = this.maxDiameterPx * 2 ** map.getZoom();
    container.classList.toggle("hide-core-labels", screenDiameterPx < MIN_LABELED_DIAMETER_PX);
  }
}
