// The page of one slide: its image, layers, measurements and correction tools.
/** @import { ToolDefinition } from "./tools.js" */

import { describeClickedAnnotation } from "./annotation-layer.js";
import { fetchData } from "./api.js";
import { createTrainingControls } from "./compartments.js";
import { findCoreAt, getCoreBounds } from "./cores.js";
import { createCorrectionEntries } from "./corrections.js";
import {
  buildPageUrl,
  createButton,
  createDefinitionList,
  createElement,
  setChildren,
  showToast,
  updateUrlState,
} from "./dom.js";
import { isRepeatedClick } from "./input.js";
import { LayerPanel } from "./layers.js";
import { createReviewCard } from "./review-card.js";
import { TOOLS } from "./tools.js";
import { SlideViewport, toLatLng, toPoint } from "./viewport.js";

const CLICK_TOLERANCE_PX = 6;
const HIGHLIGHT_STYLE = { color: "#fff", weight: 3, fill: false };

async function copyLink() {
  await navigator.clipboard.writeText(location.href);
  showToast("Link copied.");
}

/** @implements {Page} */
export class SlidePage {
  headerSection = createElement("div");
  objectSection = createElement("div");
  trainingSection = createElement("div");
  reviewSection = createElement("div");
  correctionSection = createElement("div");
  toolbar = createElement("div.toolbar");
  hint = createElement("div.hint", { hidden: true });
  /** Temporary shapes of the active tool. Cleared when the tool changes. */
  previewLayer = L.layerGroup();
  vesselEditLayer = L.layerGroup();
  highlightLayer = L.layerGroup();
  /** Whether the controls for training compartments are shown. */
  isAnnotating = false;
  /** @type {Tool | undefined} */
  activeTool;

  /** @param {SlideViewport} viewport @param {SlideDetails} details @param {string | undefined} selectedCore */
  constructor(viewport, details, selectedCore) {
    const { map } = viewport;
    this.viewport = viewport;
    this.details = details;
    this.selectedCore = selectedCore;
    map.addLayer(this.previewLayer).addLayer(this.vesselEditLayer).addLayer(this.highlightLayer);
    this.layerPanel = new LayerPanel(viewport);
    map.on("click", (event) => {
      if (isRepeatedClick(event.originalEvent)) return;
      if (this.activeTool) this.activeTool.handleClick(toPoint(event.latlng));
      else this.inspectPoint(event);
    });
    map.on("mousemove", (event) => this.activeTool?.handleMove?.(toPoint(event.latlng)));
    map.on("dblclick", () => this.activeTool?.finish?.());
  }

  get isTma() {
    return Object.keys(this.details.cores).length > 0;
  }

  get availableTools() {
    return TOOLS.filter(
      ({ kind }) => this.details.edits.includes(kind) && (kind !== "core" || this.isTma),
    );
  }

  /** @param {ToolDefinition} [selectedTool] Omit it to return to inspecting objects. */
  selectTool(selectedTool) {
    const warning = this.getUnsavedWarning();
    if (selectedTool && warning) return showToast(warning, true);
    this.activeTool?.dispose?.();
    this.previewLayer.clearLayers();
    this.activeTool = selectedTool?.create(this);
    this.viewport.map.doubleClickZoom[selectedTool ? "disable" : "enable"]();
    this.viewport.container.classList.toggle("crosshair", Boolean(selectedTool));
    setChildren(this.hint, this.activeTool?.hint).hidden = !selectedTool;
    /** @param {ToolDefinition | undefined} tool @param {string} label @param {string} shortcut */
    const createToolButton = (tool, label, shortcut) => {
      const button = createButton("", label, () => this.selectTool(tool), shortcut);
      button.ariaPressed = String(tool === selectedTool);
      return button;
    };
    const buttons = this.availableTools.map((tool) =>
      createToolButton(tool, tool.name, tool.key.toUpperCase()),
    );
    setChildren(this.toolbar, createToolButton(undefined, "Inspect", "Esc"), buttons);
    this.toolbar.hidden = !buttons.length;
    this.isAnnotating ||= selectedTool?.kind === "compartment";
    this.renderTraining();
  }

  getUnsavedWarning() {
    return this.activeTool?.getUnsavedWarning?.();
  }

  async renderTraining() {
    const hasPrediction = this.details.units.some((unit) => unit.analysis === "compartments");
    this.isAnnotating ||= hasPrediction;
    if (!this.isAnnotating) return;
    const status = await fetchData("compartments");
    setChildren(this.trainingSection, createTrainingControls(status, this.details.name));
  }

  /**
   * Select the core under a click, and show the measurements of the object or annotation there.
   * @param {L.LeafletMouseEvent} event
   */
  async inspectPoint({ latlng, originalEvent }) {
    const [x, y] = toPoint(latlng);
    const radius = CLICK_TOLERANCE_PX / 2 ** this.viewport.map.getZoom();
    const slide = this.details.name;
    this.selectedCore = findCoreAt(this.details.cores, [x, y]);
    updateUrlState({ core: this.selectedCore });
    this.render();
    const requests = this.layerPanel.objectTables.map(async ({ id, title }) => {
      const object = await fetchData("measurements", { slide, table: id, x, y, radius });
      return object && { title, ...object };
    });
    const object = (await Promise.all(requests)).find(Boolean);
    this.clearInspection();
    if (object) {
      L.geoJSON(object.geometry, {
        style: HIGHLIGHT_STYLE,
        pointToLayer: (_, position) => L.circleMarker(position, { ...HIGHLIGHT_STYLE, radius: 10 }),
        coordsToLatLng: toLatLng,
        interactive: false,
      }).addTo(this.highlightLayer);
    }
    const content = object
      ? [createElement("h3", object.title), createDefinitionList(object.values)]
      : describeClickedAnnotation(originalEvent);
    const closeButton = createButton(".plain.close", "×", () => this.clearInspection());
    closeButton.ariaLabel = "Close";
    setChildren(
      this.objectSection,
      content && createElement("section.object", closeButton, content),
    );
  }

  clearInspection() {
    setChildren(this.objectSection);
    this.highlightLayer.clearLayers();
  }

  renderHeader() {
    const { name: slide, patient, metadata, warnings, unfinished } = this.details;
    /** @type {Definition[]} */
    const definitions = [["Patient", patient], ...Object.entries(metadata)];
    setChildren(
      this.headerSection,
      createElement(
        "section",
        createElement("h1", slide),
        createDefinitionList(definitions.filter(([, text]) => text)),
        unfinished.map((text) => createElement("p.notice.error", text)),
        warnings.map((text) => createElement("p.notice.warning", text)),
        createElement(
          "div.actions",
          createButton("", "Copy link", copyLink),
          this.isTma &&
            createElement("a.button", { href: buildPageUrl("cores", { slide }) }, "Core gallery"),
          this.details.sections.length > 0 &&
            createButton(".needs-saved-input", "Compare sections", () => {
              location.hash = location.hash.replace("#/slide?", "#/compare?");
            }),
        ),
      ),
    );
  }

  render() {
    const { units, corrections, vessel_edits } = this.details;
    this.renderHeader();
    const selectedUnits = units.filter((unit) => (unit.core ?? undefined) === this.selectedCore);
    setChildren(
      this.reviewSection,
      selectedUnits.map((unit) => createReviewCard(unit)),
    );
    setChildren(
      this.correctionSection,
      corrections.length > 0 &&
        createElement(
          "section",
          createElement("h2", "Corrections"),
          createCorrectionEntries(corrections),
        ),
    );
    this.layerPanel.update(this.details, this.selectedCore);
    this.vesselEditLayer.clearLayers();
    for (const { add, at } of vessel_edits) {
      const icon = L.divIcon({
        html: createElement("span", add ? "+" : "×"),
        className: `edit ${add ? "added" : "removed"}`,
        iconSize: [18, 18],
      });
      L.marker(toLatLng(at), { icon, interactive: false, keyboard: false }).addTo(
        this.vesselEditLayer,
      );
    }
  }

  async refresh() {
    const details = await fetchData("slide", { slide: this.details.name });
    if (this.viewport.isClosed) return;
    // The selection stays on the same tissue if its core has been renamed.
    const core = this.selectedCore && this.details.cores[this.selectedCore];
    if (core) this.selectedCore = findCoreAt(details.cores, [core.x, core.y]);
    updateUrlState({ core: this.selectedCore });
    this.details = details;
    this.render();
    this.activeTool?.refresh?.();
    await this.renderTraining();
  }

  /** @param {string} key */
  handleKey(key) {
    const tool = this.availableTools.find((definition) => definition.key === key);
    if (tool || key === "Escape") this.selectTool(tool);
    else if (key === "h") this.layerPanel.toggleVisibility();
    else return this.activeTool?.handleKey?.(key);
    return true;
  }

  dispose() {
    this.layerPanel.removeOverlays();
    this.viewport.close();
  }
}

/** @type {PageOpener} */
export async function openSlidePage(main, { slide, core, tool, ...view }) {
  const details = await fetchData("slide", { slide });
  const container = createElement("div.viewport");
  const viewportArea = createElement("div.viewport-area", container);
  const sidebar = createElement("aside");
  setChildren(main, createElement("div.split-view", viewportArea, sidebar));
  const viewport = await SlideViewport.open(container, slide, details);
  const page = new SlidePage(viewport, details, core);
  viewport.bindToUrl(view, getCoreBounds(details.cores, core));
  viewportArea.append(createElement("div.tools", page.toolbar, page.hint));
  setChildren(
    sidebar,
    page.headerSection,
    page.objectSection,
    page.trainingSection,
    page.reviewSection,
    page.layerPanel.element,
    page.correctionSection,
  );
  page.layerPanel.bindToUrl(details, view);
  page.selectTool(page.availableTools.find(({ key }) => key === tool));
  page.render();
  return page;
}
