// The image area of the review queue, which keeps a slide open across its consecutive items.
import { getCoreBounds } from "./cores.js";
import { createElement, setChildren } from "./dom.js";
import { LayerPanel } from "./layers.js";
import { SlideViewport } from "./viewport.js";

/**
 * Select the layers of the analysis under review, or none of them if the reviewer gives a score.
 * @param {SlideDetails} details
 * @param {string} analysis
 * @returns {LayerState}
 */
function selectDefaultLayers({ units, layers }, analysis) {
  const isScored = units.some((unit) => unit.analysis === analysis && unit.scores);
  const ids = layers
    .filter((layer) => layer.is_default && layer.analysis === analysis && !isScored)
    .map((layer) => layer.id);
  return { enabled: Object.fromEntries([".cores", ".regions", ...ids].map((id) => [id, ""])) };
}

export class QueueViewport {
  element = createElement("div.viewport-area");
  /** @type {{ layerPanel: LayerPanel, analysis: string } | undefined} */
  current;

  /** @param {SlideDetails} details @param {string} analysis @param {string | undefined} core */
  async showItem(details, analysis, core) {
    const { current } = this;
    const isSameAnalysis = current?.analysis === analysis;
    let layerPanel = current?.layerPanel;
    if (!isSameAnalysis || layerPanel?.slide !== details.name) {
      const state = (isSameAnalysis && layerPanel?.state) || selectDefaultLayers(details, analysis);
      this.close();
      const container = createElement("div.viewport");
      setChildren(this.element, container);
      const viewport = await SlideViewport.open(container, details.name, details);
      if (!container.isConnected) return viewport.close();
      viewport.fitBounds();
      layerPanel = new LayerPanel(viewport);
      layerPanel.render(details, state);
      this.current = { layerPanel, analysis };
    }
    layerPanel.viewport.fitBounds(getCoreBounds(details.cores, core));
    if (!document.activeElement?.matches("input")) layerPanel.viewport.container.focus();
  }

  close() {
    this.current?.layerPanel.removeOverlays();
    this.current?.layerPanel.viewport.close();
    this.current = undefined;
    setChildren(this.element);
  }
}
