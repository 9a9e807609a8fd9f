// Overlays of GeoJSON features, such as regions, patterns and hot spots.
/** @import { RenderContext } from "./layers.js" */
/** @import { SlideViewport } from "./viewport.js" */
import { fetchData } from "./api.js";
import { createButton, createDefinitionList, createElement, setChildren } from "./dom.js";
import { createClassLegend, formatCssColor } from "./legends.js";
import { toLatLng } from "./viewport.js";

// Exports give this color to all classes without one. The viewer replaces it from CLASS_PALETTE.
const DEFAULT_EXPORT_COLOR = "240,160,0";
const CLASS_PALETTE = ["#e08000", "#d02070", "#2858dc", "#009688", "#7a3fd0"];
const EXCLUSION_CLASS = "Excluded";
const FILLED_LAYERS = ["pattern_regions", "compartments"];
/** @type {Record<string, number>} */
const OUTLINE_WIDTHS = { ".tissue": 1.2, compartments: 1, ".drawings": 3.5 };
// The positions of labels on an outline's bounds. Each class has its own, since outlines coincide.
const LABEL_POSITIONS = [
  [0.5, 0],
  [0.5, 1],
  [1, 0.5],
];

/** @type {WeakMap<Event, AnnotationProperties>} The topmost annotation under each click. */
const clickedAnnotations = new WeakMap();

/**
 * Create a description of the annotation that `clickEvent` hit, or return undefined if none.
 * @param {Event} clickEvent
 */
export function describeClickedAnnotation(clickEvent) {
  const properties = clickedAnnotations.get(clickEvent);
  if (!properties) return undefined;
  const { name, classification, values = [], landmark } = properties;
  const title = [name, !landmark && classification.name].filter(Boolean).join(": ");
  return createElement("div", createElement("h3", title), createDefinitionList(values));
}

/**
 * Add a label to `layer` for each of its landmarks, and return buttons that zoom to them.
 * @param {L.GeoJSON} layer
 * @param {SlideViewport} viewport
 * @param {string} color
 * @param {number} classIndex
 */
function addLandmarks(layer, viewport, color, classIndex) {
  const [across, down] = LABEL_POSITIONS[classIndex % LABEL_POSITIONS.length];
  return /** @type {L.Polygon[]} */ (layer.getLayers()).flatMap((shape) => {
    /** @type {AnnotationProperties} */
    const { name, landmark } = shape.feature?.properties ?? {};
    if (!landmark) return [];
    const bounds = shape.getBounds();
    const x = bounds.getWest() + across * (bounds.getEast() - bounds.getWest());
    const y = bounds.getSouth() + down * (bounds.getNorth() - bounds.getSouth());
    const html = createElement("span", { style: { background: color } }, landmark.label);
    const icon = L.divIcon({ html, className: "landmark-label", iconSize: [40, 20] });
    layer.addLayer(L.marker(toLatLng([x, y]), { icon, interactive: false, keyboard: false }));
    const label = [createElement("span", name), createElement("span.muted", landmark.value)];
    return createButton(".plain.landmark", label, () => viewport.fitBounds(bounds.pad(0.1)));
  });
}

/** @param {Annotation[]} features @param {L.PathOptions} style @param {boolean} interactive */
function createShapeLayer(features, style, interactive) {
  const layer = L.geoJSON(features, { style, coordsToLatLng: toLatLng, interactive });
  return layer.on("click", ({ originalEvent, propagatedFrom }) => {
    if (clickedAnnotations.has(originalEvent)) return;
    clickedAnnotations.set(originalEvent, propagatedFrom.feature.properties);
  });
}

/** @param {RenderContext} context @returns {Promise<undefined>} */
export async function renderAnnotations({ panel, description, group, legend, hiddenClasses }) {
  const { id, endpoint = "annotations" } = description;
  const isTissue = endpoint === "tissue";
  if (isTissue && !(await panel.viewport.hasImage)) {
    setChildren(legend, createElement("span.muted", "This layer needs the slide file."));
    return;
  }
  const features = await fetchData(endpoint, {
    slide: panel.slide,
    table: endpoint === "annotations" ? id : null,
  });
  const featuresByClass = Map.groupBy(features, ({ properties }) => properties.classification.name);
  const classes = [...featuresByClass].map(([name, classFeatures], index) => {
    const rgb = classFeatures[0].properties.classification.color;
    const isDefaultColor = String(rgb) === DEFAULT_EXPORT_COLOR;
    const color = isDefaultColor
      ? CLASS_PALETTE[index % CLASS_PALETTE.length]
      : formatCssColor(rgb);
    const style = {
      color,
      weight: OUTLINE_WIDTHS[id] ?? 2,
      fillOpacity: name === EXCLUSION_CLASS || FILLED_LAYERS.includes(id) ? 0.25 : 0,
      smoothFactor: 0.2,
      className: `shape-${endpoint}`,
    };
    const layer = createShapeLayer(classFeatures, style, !isTissue);
    const list = createElement("div", addLandmarks(layer, panel.viewport, color, index));
    return { name, color, layer, list };
  });

  function applyVisibility() {
    for (const { name, layer, list } of classes) {
      list.hidden = hiddenClasses.has(name);
      if (list.hidden) group.removeLayer(layer);
      else group.addLayer(layer);
    }
  }

  applyVisibility();
  if (isTissue) return;
  const colors = classes.map(({ color }) => color);
  setChildren(
    legend,
    createClassLegend([...featuresByClass.keys()], colors, hiddenClasses, () => {
      applyVisibility();
      panel.onChange();
    }),
    createElement(
      "div.landmarks",
      classes.map(({ list }) => list),
    ),
  );
}
