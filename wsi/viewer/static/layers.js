// Overlay layers of a slide, and the sidebar panel that selects and colors them.
/** @import { SlideViewport } from "./viewport.js" */
import { renderAnnotations } from "./annotation-layer.js";
import { CoreLayer } from "./cores.js";
import {
  createButton,
  createElement,
  createSelect,
  decodeUrlValue,
  encodeUrlValue,
  getErrorMessage,
  setChildren,
  updateUrlState,
} from "./dom.js";
import { renderMap, renderObjects } from "./raster-layers.js";

/**
 * @typedef {object} RenderContext
 * @property {LayerPanel} panel
 * @property {LayerDescription} description
 * @property {string} by The column or map variable that determines the colors.
 * @property {L.LayerGroup} group Receives the Leaflet layers.
 * @property {HTMLElement} legend
 * @property {Set<string>} hiddenClasses
 * @property {() => void} onTileError
 */
/** @typedef {() => Promise<void>} ZoomHandler */

// These layers show corrections, so they can change without a new measurement.
const CORRECTED_LAYERS = [".regions", ".drawings", "scores"];

/** @param {RenderContext} context @returns {undefined} */
function renderCores({ panel, group }) {
  group.addLayer(panel.coreLayer.group);
}

/**
 * Return the layers of `details`, and those that are not result files.
 * @param {SlideDetails} details
 * @param {boolean} hasPixelSize
 * @returns {LayerDescription[]}
 */
function listLayers({ layers, cores, units, edits }, hasPixelSize) {
  const kind = "annotations";
  /** @type {(LayerDescription | false)[]} */
  const descriptions = [
    ...layers,
    edits.includes("compartment") && {
      id: ".drawings",
      title: "Drawn compartments",
      kind,
      endpoint: "drawings",
      is_default: true,
    },
    Object.keys(cores).length > 0 && {
      id: ".cores",
      title: "Cores",
      kind: "cores",
      is_default: true,
    },
    hasPixelSize && { id: ".tissue", title: "Tissue", kind, endpoint: "tissue", is_default: false },
    units.length > 0 && {
      id: ".regions",
      title: "Regions",
      kind,
      endpoint: "regions",
      is_default: true,
    },
  ];
  return descriptions.filter((description) => description !== false);
}

const RENDERERS = {
  cores: renderCores,
  annotations: renderAnnotations,
  map: renderMap,
  objects: renderObjects,
};

/** One overlay, with its checkbox, column selector and legend. */
class Overlay {
  legend = createElement("div");
  errorArea = createElement("div");
  /** @type {L.LayerGroup | undefined} */
  group;
  /** @type {ZoomHandler | undefined} */
  onZoom;

  /**
   * @param {LayerPanel} panel
   * @param {LayerDescription} description
   * @param {string | undefined} column The coloring column; undefined disables the overlay.
   * @param {string[]} [hiddenClasses]
   */
  constructor(panel, description, column, hiddenClasses) {
    const { title, columns = {}, kind } = description;
    const options = Object.entries(columns);
    this.panel = panel;
    this.description = description;
    this.hiddenClasses = new Set(hiddenClasses);
    this.isEnabled = column !== undefined;
    this.column = column || (kind === "map" ? options[0][0] : "");
    const checkbox = createElement("input", { type: "checkbox", checked: this.isEnabled });
    checkbox.onchange = () => this.update(checkbox.checked, this.column);
    /** @type {SelectOption[]} */
    const defaultOptions = kind === "objects" ? [["", "Default colours"]] : [];
    this.columnSelect =
      options.length > 0 &&
      createSelect(`Colour ${title} by`, [...defaultOptions, ...options], this.column, (value) =>
        this.update(this.isEnabled, value),
      );
    const controls = createElement(
      "div.row",
      createElement("label", checkbox, title),
      this.columnSelect,
    );
    this.element = createElement("div.layer", controls, this.legend, this.errorArea);
  }

  /** @param {boolean} isEnabled @param {string} column */
  update(isEnabled, column) {
    if (column !== this.column) this.hiddenClasses.clear();
    this.isEnabled = isEnabled;
    this.column = column;
    this.render();
    this.panel.onChange();
  }

  async render() {
    const { panel, description } = this;
    const legend = createElement("div");
    this.remove();
    this.legend.replaceWith(legend);
    this.legend = legend;
    setChildren(this.errorArea);
    if (this.columnSelect) this.columnSelect.hidden = !this.isEnabled;
    if (!this.isEnabled) return;
    const group = L.layerGroup().addTo(panel.viewport.map);
    this.group = group;
    /** @param {string} message */
    const showError = (message) => {
      if (group !== this.group) return;
      const retryButton = createButton(".small", "Try again", () => this.render());
      setChildren(this.errorArea, createElement("p.notice.error", `${message} `, retryButton));
    };
    /** @param {unknown} error */
    const showFailure = (error) => showError(`This layer is not shown. ${getErrorMessage(error)}`);
    const onTileError = () => showError("Parts of this layer could not be loaded.");
    const { column: by, hiddenClasses } = this;
    const context = { panel, description, by, group, legend, hiddenClasses, onTileError };
    const onZoom = await RENDERERS[description.kind](context)?.catch(showFailure);
    // A newer render has replaced this one during the request.
    if (group !== this.group || !onZoom) return;
    this.onZoom = () => onZoom().catch(showFailure);
    this.onZoom();
  }

  remove() {
    this.group?.remove();
    this.group = undefined;
    this.onZoom = undefined;
  }
}

export class LayerPanel {
  /** @type {SlideDetails | undefined} */
  details;
  /** @type {Overlay[]} */
  overlays = [];
  overlayList = createElement("div");
  opacitySlider = createElement("input", {
    type: "range",
    min: "0",
    max: "1",
    step: "0.05",
    value: "1",
    ariaLabel: "Opacity",
    title: "Opacity (H hides the layers)",
    oninput: () => this.applyOpacity(),
  });
  element = createElement(
    "section",
    createElement("div.row", createElement("h2", "Layers"), this.opacitySlider),
    this.overlayList,
  );

  /** Called if the user changes a layer. */
  onChange = () => {};

  /** @param {SlideViewport} viewport */
  constructor(viewport) {
    this.viewport = viewport;
    this.coreLayer = new CoreLayer(viewport);
    viewport.map.on("zoomend", () => {
      for (const overlay of this.overlays) overlay.onZoom?.();
    });
  }

  /**
   * @param {SlideDetails} details
   * @param {LayerState} state
   */
  render(details, { enabled, hidden = {} }) {
    const previousIds = this.overlays.map((overlay) => overlay.description.id);
    this.removeOverlays();
    this.details = details;
    const hasPixelSize = Boolean(details.mpp || this.viewport.mpp);
    this.overlays = listLayers(details, hasPixelSize).map((description) => {
      const { id, is_default } = description;
      const isNewLayer = previousIds.length > 0 && !previousIds.includes(id);
      const defaultColumn = is_default ? "" : undefined;
      const column = enabled && !isNewLayer ? enabled[id] : defaultColumn;
      return new Overlay(this, description, column, hidden[id]);
    });
    setChildren(
      this.overlayList,
      this.overlays.map((overlay) => overlay.element),
    );
    for (const overlay of this.overlays) overlay.render();
  }

  /**
   * Render the layers that the URL's `parameters` select, and keep the URL current.
   * @param {SlideDetails} details
   * @param {Record<string, string>} parameters
   */
  bindToUrl(details, { layers, hidden }) {
    this.onChange = () => {
      const { state } = this;
      updateUrlState({
        layers: JSON.stringify(state.enabled),
        hidden: encodeUrlValue(state.hidden),
      });
    };
    this.render(details, { enabled: decodeUrlValue(layers), hidden: decodeUrlValue(hidden) });
  }

  /**
   * Reload the layers that differ between the displayed slide and its newer `details`.
   * @param {SlideDetails} details
   * @param {string | null | undefined} selectedCore
   */
  update(details, selectedCore) {
    const previous = this.details;
    this.details = details;
    this.coreLayer.render(details, selectedCore);
    if (details.result_version !== previous?.result_version) {
      this.render(details, this.state);
    } else if (JSON.stringify(details.corrections) !== JSON.stringify(previous.corrections)) {
      for (const overlay of this.overlays) {
        if (CORRECTED_LAYERS.includes(overlay.description.id)) overlay.render();
      }
    }
  }

  get slide() {
    return this.details?.name;
  }

  /** @returns {LayerState} */
  get state() {
    const overlays = this.overlays.filter((overlay) => overlay.isEnabled);
    const filtered = overlays.filter((overlay) => overlay.hiddenClasses.size);
    return {
      enabled: Object.fromEntries(
        overlays.map(({ description, column }) => [description.id, column]),
      ),
      hidden: Object.fromEntries(
        filtered.map(({ description, hiddenClasses }) => [description.id, [...hiddenClasses]]),
      ),
    };
  }

  /** The enabled layers whose objects can be clicked. */
  get objectTables() {
    return this.overlays
      .filter((overlay) => overlay.isEnabled && overlay.description.kind === "objects")
      .map((overlay) => overlay.description);
  }

  applyOpacity() {
    for (const name of ["results", "overlayPane", "markerPane"]) {
      this.viewport.map.getPane(name)?.style.setProperty("opacity", this.opacitySlider.value);
    }
  }

  toggleVisibility() {
    this.opacitySlider.valueAsNumber = this.opacitySlider.valueAsNumber ? 0 : 1;
    this.applyOpacity();
  }

  removeOverlays() {
    for (const overlay of this.overlays) overlay.remove();
  }
}
