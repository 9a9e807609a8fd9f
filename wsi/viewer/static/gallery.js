// The Cores page: a grid of a TMA's cores, each with its patient and grade.
import { buildApiUrl, fetchData } from "./api.js";
import { buildPageUrl, createElement, setChildren } from "./dom.js";
import { createStatusBadge } from "./review-card.js";

/** @type {PageOpener} */
export async function openGalleryPage(main, { slide }) {
  const grid = createElement("div.gallery");
  const actions = createElement("div.actions");
  /** @type {Map<string, HTMLImageElement>} Reused across refreshes, to avoid reloading images. */
  const imagesByUrl = new Map();
  const { error } = await fetchData("slide_size", { slide });

  /** @param {Core} core */
  function getCoreImage({ x, y, diameter_px, missing }) {
    if (missing || error) return createElement("div.placeholder", missing && "no tissue");
    const src = buildApiUrl("crop", { slide, x, y, side: 1.12 * diameter_px });
    if (!imagesByUrl.has(src))
      imagesByUrl.set(src, createElement("img", { loading: "lazy", alt: "", src }));
    return imagesByUrl.get(src);
  }

  /** @param {string} name @param {Core} core @param {ReviewUnit[]} slideUnits */
  function createCoreCard(name, core, slideUnits) {
    const units = slideUnits.filter((unit) => unit.core === name);
    const primaryUnit =
      units.find((unit) => unit.scores) ?? units.find((unit) => unit.review_reason) ?? units.at(0);
    const measurements = units
      .filter((unit) => !unit.scores)
      .flatMap((unit) => unit.measurements.slice(1, 2));
    return createElement(
      "a.core",
      { href: buildPageUrl("slide", { slide, core: name }) },
      getCoreImage(core),
      createElement(
        "div.row",
        createElement("b", name),
        createElement("span.muted", units.at(0)?.patient),
        createElement("span.spacer"),
        primaryUnit && createStatusBadge(primaryUnit),
      ),
      measurements.map(([label, text]) => createElement("div.note", `${label}: ${text}`)),
    );
  }

  async function refresh() {
    const { cores, units } = await fetchData("slide", { slide });
    const reviewCount = units.filter((unit) => unit.review_reason && unit.is_leaf).length;
    setChildren(
      grid,
      Object.entries(cores).map(([name, core]) => createCoreCard(name, core, units)),
    );
    setChildren(
      actions,
      createElement("a.button", { href: buildPageUrl("slide", { slide }) }, "Whole slide"),
      createElement("a.button", { href: buildPageUrl("queue", { slide, every: 1 }) }, "Review all"),
      reviewCount > 0 &&
        createElement(
          "a.button.primary",
          { href: buildPageUrl("queue", { slide }) },
          `Review ${reviewCount} flagged`,
        ),
    );
  }

  await refresh();
  const titleBar = createElement(
    "div.title-bar",
    createElement("h1", slide),
    createElement("span.spacer"),
    actions,
  );
  const notice =
    error &&
    createElement(
      "p.notice.warning",
      `The slide cannot be opened, so the cores have no images. ${error}`,
    );
  setChildren(main, createElement("div.page", titleBar, notice, grid));
  return { refresh };
}
