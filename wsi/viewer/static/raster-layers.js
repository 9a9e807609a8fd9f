// Tiled overlays: stored maps, and objects as outlines or, at low zoom, as a heat map.
/** @import { RenderContext, ZoomHandler } from "./layers.js" */
import { fetchData } from "./api.js";
import { recordOutlineViews } from "./blinding.js";
import { createElement, setChildren } from "./dom.js";
import { createClassLegend, createColorBar, formatCssColor } from "./legends.js";
import { OutlineLayer } from "./outlines.js";
import { createTileLayer } from "./viewport.js";

const HEATMAP_OPTIONS = { pane: "results", opacity: 0.6, className: "heatmap" };

/** @param {RenderContext} context @returns {Promise<undefined>} */
export async function renderMap({ panel, description, by, group, legend, onTileError }) {
  const query = { slide: panel.slide, map: description.id, by };
  const { low, high } = await fetchData("map_scale", query);
  createTileLayer("map_tile", query, { ...HEATMAP_OPTIONS, bounds: panel.viewport.bounds })
    .on("tileerror", onTileError)
    .addTo(group);
  setChildren(legend, createColorBar([low, high]));
}

/**
 * Return a zoom handler that shows outlines at high zoom and a heat map at low zoom.
 * @param {RenderContext} context
 * @returns {Promise<ZoomHandler>}
 */
export async function renderObjects(context) {
  const { panel, description, by, group, legend, hiddenClasses, onTileError } = context;
  const { map, bounds } = panel.viewport;
  const query = { slide: panel.slide, table: description.id, by };
  const { classes, colors, limits, min_zoom, steps_per_px } = await fetchData(
    "object_style",
    query,
  );
  const style = {
    colors,
    isHidden: (/** @type {number} */ index) => hiddenClasses.has(classes[index]),
    stepsPerPx: steps_per_px,
    fillOpacity: limits ? 0.55 : 0,
  };
  // Leaflet rounds the zoom when it selects tiles, but not when it prunes them.
  const outlineLayer = new OutlineLayer(query, style, { bounds, minZoom: min_zoom - 0.5 });
  outlineLayer.on("tileerror", onTileError);
  outlineLayer.on("tileload", ({ coords }) =>
    recordOutlineViews(panel.details, description.id, coords),
  );
  const outlineView = { layer: outlineLayer, scale: limits && createColorBar(limits) };
  const scaleArea = createElement("div");
  /** @type {{ hidden: string, layer: L.Layer, scale: Child } | undefined} */
  let heatmapView;

  /** Return the hidden classes for the heat map, or undefined if the zoom calls for outlines. */
  function getHeatmapFilter() {
    if (Math.round(map.getZoom()) >= min_zoom) return undefined;
    return [...classes.keys()].filter(style.isHidden).join();
  }

  /** @param {string} hidden */
  async function loadHeatmapView(hidden) {
    const { limits, unit, max_native_zoom } = await fetchData("density_scale", {
      ...query,
      hidden,
    });
    const options = { ...HEATMAP_OPTIONS, bounds, maxNativeZoom: max_native_zoom };
    const layer = createTileLayer("density_tile", { ...query, hidden }, options);
    const scale = limits ? createColorBar(limits, unit) : createElement("div.legend.muted", unit);
    return { hidden, layer: layer.on("tileerror", onTileError), scale };
  }

  async function updateView() {
    const hidden = getHeatmapFilter();
    if (hidden !== undefined && hidden !== heatmapView?.hidden) {
      const loadedView = await loadHeatmapView(hidden);
      // If the zoom or the classes have changed during the request, another call handles that.
      if (hidden !== getHeatmapFilter() || hidden === heatmapView?.hidden) return;
      heatmapView = loadedView;
    }
    const view = hidden === undefined || !heatmapView ? outlineView : heatmapView;
    if (!group.hasLayer(view.layer)) group.clearLayers().addLayer(view.layer);
    setChildren(scaleArea, view.scale);
  }

  const classLegend = createClassLegend(classes, colors.map(formatCssColor), hiddenClasses, () => {
    outlineLayer.repaintTiles();
    panel.onChange();
    updateView();
  });
  setChildren(legend, classLegend, scaleArea);
  return updateView;
}
