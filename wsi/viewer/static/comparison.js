// Two registered sections side by side. The right one is resampled into the left one's coordinates.
import { fetchData } from "./api.js";
import { buildPageUrl, createElement, createSelect, setChildren } from "./dom.js";
import { LayerPanel } from "./layers.js";
import { createReviewCard } from "./review-card.js";
import { SlideViewport } from "./viewport.js";

const CURSOR_STYLE = { radius: 7, color: "#00c853", weight: 2, fill: false, interactive: false };

/**
 * Apply each pan and zoom of either map to the other, and mirror the pointer's position.
 * @param {L.Map} first
 * @param {L.Map} second
 */
function linkMaps(first, second) {
  let isSynchronizing = false;
  for (const [source, target] of [
    [first, second],
    [second, first],
  ]) {
    const cursor = L.circleMarker([0, 0], { ...CURSOR_STYLE, className: "linked-cursor" });
    source.on("mousemove", ({ latlng }) => cursor.setLatLng(latlng).addTo(target));
    source.on("mouseout", () => cursor.remove());
    source.on("move", () => {
      if (isSynchronizing) return;
      isSynchronizing = true;
      target.setView(source.getCenter(), source.getZoom(), { animate: false });
      isSynchronizing = false;
    });
  }
}

/** @param {string} slide */
function createPane(slide) {
  const container = createElement("div.viewport");
  const title = createElement("a.pane-title", { href: buildPageUrl("slide", { slide }) }, slide);
  return { container, element: createElement("div.viewport-area.pane", container, title) };
}

/** @param {SlideDetails} details @param {string} other The name of the right section. */
function createSectionControls({ name, sections }, other) {
  const problems = sections.find((section) => section.name === other)?.problems ?? [
    `${other} is no longer registered with ${name}.`,
  ];
  /** @param {string} section */
  const selectSection = (section) => {
    const view = Object.fromEntries(new URLSearchParams(location.hash.split("?")[1]));
    location.hash = buildPageUrl("compare", { ...view, other: section });
  };
  /** @type {SelectOption[]} */
  const options = sections.map((section) => [section.name, section.name]);
  const swapUrl = buildPageUrl("compare", { slide: other, other: name });
  return createElement(
    "section",
    createElement("h1", name),
    createElement("label", "Compare with ", createSelect("Section", options, other, selectSection)),
    createElement(
      "p.note",
      `The right image is warped onto ${name}, whose layers are on the left.`,
    ),
    problems.map((text) => createElement("p.notice.warning", text)),
    createElement("div.actions", createElement("a.button", { href: swapUrl }, "Swap sides")),
  );
}

/** @type {PageOpener} */
export async function openComparisonPage(main, { slide, other: requestedSection, ...view }) {
  const details = await fetchData("slide", { slide });
  const other = requestedSection ?? details.sections.at(0)?.name;
  if (!other) throw new Error(`${slide} has no registered section. Run wsi register.`);
  const panes = [slide, other].map(createPane);
  const summary = createElement("div");
  const sidebar = createElement("aside");
  setChildren(main, createElement("div.split-view", panes[0].element, panes[1].element, sidebar));
  const left = await SlideViewport.open(panes[0].container, slide, details);
  const right = await SlideViewport.open(panes[1].container, other, left, slide);
  linkMaps(left.map, right.map);
  left.bindToUrl(view);
  const layerPanel = new LayerPanel(left);
  layerPanel.bindToUrl(details, view);
  setChildren(sidebar, summary, layerPanel.element);

  async function refresh() {
    const sections = await Promise.all(
      [slide, other].map((name) => fetchData("slide", { slide: name })),
    );
    if (left.isClosed) return;
    const units = sections.flatMap(({ units }) => units).filter((unit) => unit.reference);
    layerPanel.update(sections[0], undefined);
    setChildren(
      summary,
      createSectionControls(sections[0], other),
      units.map((unit) => createReviewCard(unit)),
    );
  }

  await refresh();
  return {
    refresh,
    handleKey(key) {
      if (key === "h") layerPanel.toggleVisibility();
      return key === "h";
    },
    dispose() {
      layerPanel.removeOverlays();
      left.close();
      right.close();
    },
  };
}
