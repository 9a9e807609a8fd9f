// A zoomable slide image with a scale bar and an overview. Coordinates are full-resolution pixels.
import { buildApiUrl, fetchData } from "./api.js";
import {
  createButton,
  createElement,
  getErrorMessage,
  setChildren,
  updateUrlState,
} from "./dom.js";

export const TILE_OPTIONS = {
  tileSize: 512,
  minZoom: -20,
  maxZoom: 4,
  maxNativeZoom: 0,
  updateWhenZooming: false,
};
/** The style of a shape that is not saved yet. */
export const PREVIEW_STYLE = {
  color: "#d02070",
  weight: 2,
  dashArray: "5 4",
  fillOpacity: 0.12,
  interactive: false,
  className: "preview",
};
// Like L.CRS.Simple, but y increases downward.
const PIXEL_CRS = { ...L.CRS.Simple, transformation: new L.Transformation(1, 0, 1, 0) };
const OVERVIEW_SIZE_PX = 170;
const MAX_SCALE_BAR_PX = 140;

/** @param {number[]} point (x, y) */
export function toLatLng([x, y]) {
  return L.latLng(y, x);
}

/**
 * Convert a Leaflet position to (x, y), rounded to 0.1 pixel.
 * @param {L.LatLng} position
 * @returns {Point}
 */
export function toPoint({ lng, lat }) {
  return [Math.round(lng * 10) / 10, Math.round(lat * 10) / 10];
}

/** @param {number} left @param {number} top @param {number} right @param {number} bottom */
export function createBounds(left, top, right, bottom) {
  return L.latLngBounds([top, left], [bottom, right]);
}

/** @param {string} endpoint @param {Query} query @param {L.TileLayerOptions} options */
export function createTileLayer(endpoint, query, options) {
  return L.tileLayer(`${buildApiUrl(endpoint, query)}&z={z}&x={x}&y={y}`, {
    ...TILE_OPTIONS,
    ...options,
  });
}

/** @param {string} slide @returns {Promise<SlideSize>} */
function fetchSlideSize(slide) {
  return fetchData("slide_size", { slide }).catch((error) => ({ error: getErrorMessage(error) }));
}

export class SlideViewport {
  imageLayer = L.layerGroup();
  imageNotice = createElement("p.notice.warning.slide-unavailable", { hidden: true });
  overview = createElement("div");
  isClosed = false;
  /** @type {string | undefined} */
  alignedTo;
  /** Resolves to true if the slide file can be read. */
  hasImage = Promise.resolve(false);

  /**
   * @param {HTMLElement} container
   * @param {string} slide
   * @param {SlideSize} storedSize From the results; allows a viewport without the slide file.
   * @param {string} [alignedTo] The registered section whose coordinates and size are used.
   */
  static async open(container, slide, storedSize = {}, alignedTo = undefined) {
    const sizeRequest = fetchSlideSize(slide);
    const { width, height, mpp, error } = storedSize.width ? storedSize : await sizeRequest;
    if (!width || !height) throw new Error(`The slide cannot be shown: ${error}`);
    const viewport = new SlideViewport(container, width, height, mpp);
    viewport.alignedTo = alignedTo;
    viewport.hasImage = sizeRequest.then((size) => viewport.showImage(slide, size));
    return viewport;
  }

  /** @param {HTMLElement} container @param {number} width @param {number} height @param {number | null} [mpp] */
  constructor(container, width, height, mpp) {
    this.container = container;
    this.width = width;
    this.height = height;
    this.mpp = mpp;
    this.bounds = createBounds(0, 0, width, height);
    this.map = L.map(container, {
      crs: PIXEL_CRS,
      minZoom: this.computeZoomToFit(300),
      maxZoom: 3,
      zoomSnap: 0,
      wheelPxPerZoomLevel: 50,
      maxBounds: this.bounds.pad(1),
      attributionControl: false,
      fadeAnimation: false,
    });
    this.map.createPane("results").style.zIndex = "350";
    this.resizeObserver = new ResizeObserver(() => this.map.invalidateSize());
    this.resizeObserver.observe(container);
    this.map.addLayer(this.imageLayer);
    this.addControl("topright", this.imageNotice);
    this.addControl("bottomright", this.overview);
    if (mpp) this.addScaleBar(mpp);
  }

  /**
   * Return the highest integer zoom, at most 0, at which the slide fits in `sizePx` pixels.
   * @param {number} sizePx
   */
  computeZoomToFit(sizePx) {
    return Math.min(Math.floor(Math.log2(sizePx / Math.max(this.width, this.height))), 0);
  }

  get tileEndpoint() {
    return this.alignedTo ? "aligned_tile" : "tile";
  }

  /**
   * Show the position in the URL's `parameters`, or else `defaultBounds`, and keep the URL current.
   * @param {Record<string, string>} parameters
   * @param {L.LatLngBounds} [defaultBounds]
   */
  bindToUrl({ x, y, zoom }, defaultBounds) {
    const { map } = this;
    map.on("moveend", () => {
      const [x, y] = toPoint(map.getCenter()).map(Math.round);
      if (this.container.isConnected) updateUrlState({ x, y, zoom: map.getZoom().toFixed(2) });
    });
    if (x && y)
      map.setView(toLatLng([Number(x), Number(y)]), Number(zoom ?? 0), { animate: false });
    else this.fitBounds(defaultBounds);
  }

  fitBounds(bounds = this.bounds) {
    this.map.fitBounds(bounds, { animate: false, padding: [16, 16] });
  }

  /**
   * Add the slide's tiles and return true, or add its thumbnail if the file cannot be read.
   * @param {string} slide
   * @param {SlideSize} size
   */
  showImage(slide, { error }) {
    if (this.isClosed) return false;
    this.imageLayer.clearLayers();
    this.imageNotice.hidden = true;
    delete this.container.dataset.image;
    if (error) {
      this.showImageNotice(
        slide,
        "The slide cannot be opened, so only its results are shown.",
        error,
      );
      if (this.alignedTo) return false;
      const thumbnail = L.imageOverlay(buildApiUrl("thumbnail", { slide }), this.bounds, {
        pane: "tilePane",
        opacity: 0.5,
      });
      thumbnail.on("error", () => thumbnail.remove()).addTo(this.imageLayer);
      return false;
    }
    const tiles = this.addTiles(slide, { zIndex: 2, className: "slide" });
    tiles.once("tileerror", async () => {
      this.container.dataset.image = "incomplete";
      const reason = (await fetchSlideSize(slide)).error ?? "";
      this.showImageNotice(slide, "Parts of the image are missing or blurred.", reason);
    });
    tiles.once("load", () => {
      this.container.dataset.image ??= "loaded";
      // A single low-resolution tile under the others fills the gaps during panning.
      const baseZoom = this.computeZoomToFit(TILE_OPTIONS.tileSize);
      this.addTiles(slide, { zIndex: 1, maxNativeZoom: baseZoom, maxZoom: baseZoom + 6 });
      const baseTileUrl = buildApiUrl(this.tileEndpoint, {
        slide,
        aligned_to: this.alignedTo,
        z: baseZoom,
        x: 0,
        y: 0,
      });
      this.addOverview(baseTileUrl, TILE_OPTIONS.tileSize * 2 ** -baseZoom);
    });
    return true;
  }

  /** @param {string} slide @param {string} title @param {string} reason */
  showImageNotice(slide, title, reason) {
    const reloadImage = () => {
      this.hasImage = fetchSlideSize(slide).then((size) => this.showImage(slide, size));
    };
    const retryButton = createButton(".small", "Try again", reloadImage);
    setChildren(this.imageNotice, createElement("b", title), ` ${reason} `, retryButton);
    this.imageNotice.hidden = false;
  }

  /**
   * Add a layer of slide tiles. Tiles at the right and bottom edges are clipped to the slide.
   * @param {string} slide
   * @param {L.TileLayerOptions} options
   */
  addTiles(slide, options) {
    const layer = createTileLayer(
      this.tileEndpoint,
      { slide, aligned_to: this.alignedTo },
      { bounds: this.bounds, ...options },
    );
    layer.on("tileloadstart", ({ tile, coords: { x, y, z } }) => {
      const tilesPerPx = 2 ** z / TILE_OPTIONS.tileSize;
      const rightPercent = 100 * Math.max(x + 1 - this.width * tilesPerPx, 0);
      const bottomPercent = 100 * Math.max(y + 1 - this.height * tilesPerPx, 0);
      if (rightPercent || bottomPercent) {
        tile.style.clipPath = `inset(0 ${rightPercent}% ${bottomPercent}% 0)`;
      }
    });
    return layer.addTo(this.imageLayer);
  }

  /** @param {L.ControlPosition} position @param {HTMLElement} element */
  addControl(position, element) {
    L.DomEvent.disableClickPropagation(element);
    const control = new L.Control({ position });
    control.onAdd = () => element;
    control.addTo(this.map);
    return element;
  }

  /** @param {number} mpp */
  addScaleBar(mpp) {
    const scaleBar = this.addControl("bottomleft", createElement("div.scale-bar"));
    this.map.on("zoomend load", () => {
      const umPerPx = mpp / 2 ** this.map.getZoom();
      const maxLengthUm = umPerPx * MAX_SCALE_BAR_PX;
      const decade = 10 ** Math.floor(Math.log10(maxLengthUm));
      const lengthUm = decade * ([5, 2].find((step) => step * decade <= maxLengthUm) ?? 1);
      const label =
        lengthUm >= 1000 ? `${lengthUm / 1000} mm` : `${Number(lengthUm.toPrecision(1))} µm`;
      setChildren(scaleBar, label).style.width = `${lengthUm / umPerPx}px`;
    });
  }

  /**
   * @param {string} imageUrl A square image whose top left corner is that of the slide.
   * @param {number} imageSidePx The image's side, in full-resolution pixels.
   */
  addOverview(imageUrl, imageSidePx) {
    const scale = OVERVIEW_SIZE_PX / Math.max(this.width, this.height);
    /** @param {number} length */
    const toCssLength = (length) => `${length * scale}px`;
    const visibleArea = createElement("div.visible-area");
    const image = createElement("img", {
      src: imageUrl,
      alt: "Overview",
      draggable: false,
      style: { width: toCssLength(imageSidePx) },
    });
    const style = { width: toCssLength(this.width), height: toCssLength(this.height) };
    const overview = createElement("div.overview", { style }, image, visibleArea);
    setChildren(this.overview, overview);
    const updateVisibleArea = () => {
      const view = this.map.getBounds();
      Object.assign(visibleArea.style, {
        left: toCssLength(view.getWest()),
        top: toCssLength(view.getSouth()),
        width: toCssLength(view.getEast() - view.getWest()),
        height: toCssLength(view.getNorth() - view.getSouth()),
      });
    };
    this.map.on("move", updateVisibleArea);
    updateVisibleArea();
    /** @param {PointerEvent} event */
    const panToPointer = ({ buttons, offsetX, offsetY }) => {
      if (buttons) this.map.panTo(toLatLng([offsetX / scale, offsetY / scale]), { animate: false });
    };
    overview.onpointerdown = panToPointer;
    overview.onpointermove = panToPointer;
  }

  close() {
    this.isClosed = true;
    this.resizeObserver.disconnect();
    // Clear this private flag, or Leaflet completes a running zoom animation on the removed map.
    Object.assign(this.map, { _animatingZoom: false });
    this.map.remove();
  }
}
