// A tile layer that draws object outlines on canvases.
import { fetchData } from "./api.js";
import { TILE_OPTIONS } from "./viewport.js";

/**
 * @typedef {object} OutlineStyle
 * @property {Rgb[]} colors
 * @property {(colorIndex: number) => boolean} isHidden
 * @property {number} stepsPerPx Vertex coordinate units per tile pixel.
 * @property {number} fillOpacity
 */

const MISSING_VALUE_COLOR = [150, 150, 150];
const POINT_RADIUS_PX = 4;

/**
 * Decode an outline tile into rings (x, y, x, y, ...), grouped by color index.
 * @param {Int32Array} data Ring count, vertex count per ring, color index per ring, vertices.
 */
function decodeRings(data) {
  const ringCount = data[0];
  /** @type {Map<number, Int32Array[]>} */
  const ringsByColor = new Map();
  let start = 1 + 2 * ringCount;
  for (let index = 0; index < ringCount; index++) {
    const end = start + 2 * data[1 + index];
    const colorIndex = data[1 + ringCount + index];
    if (!ringsByColor.has(colorIndex)) ringsByColor.set(colorIndex, []);
    ringsByColor.get(colorIndex)?.push(data.subarray(start, end));
    start = end;
  }
  return ringsByColor;
}

/**
 * @param {CanvasRenderingContext2D} context
 * @param {Int32Array} data
 * @param {number} scale Canvas pixels per tile pixel.
 * @param {OutlineStyle} style
 */
function drawOutlines(context, data, scale, { colors, stepsPerPx, isHidden, fillOpacity }) {
  const pxPerStep = scale / stepsPerPx;
  context.lineWidth = 1.6;
  context.lineJoin = "bevel";
  for (const [colorIndex, rings] of decodeRings(data)) {
    if (isHidden(colorIndex)) continue;
    const rgb = (colors[colorIndex] ?? MISSING_VALUE_COLOR).join(" ");
    context.strokeStyle = `rgb(${rgb})`;
    context.fillStyle = `rgb(${rgb} / ${fillOpacity})`;
    // One path per ring: a single path with thousands of rings is much slower to draw.
    for (const ring of rings) {
      context.beginPath();
      if (ring.length === 2) {
        context.arc(ring[0] * pxPerStep, ring[1] * pxPerStep, POINT_RADIUS_PX, 0, 2 * Math.PI);
      } else {
        for (let offset = 0; offset < ring.length; offset += 2) {
          context.lineTo(ring[offset] * pxPerStep, ring[offset + 1] * pxPerStep);
        }
      }
      if (fillOpacity) context.fill();
      context.stroke();
    }
  }
}

export class OutlineLayer extends L.GridLayer {
  /** @type {WeakMap<HTMLElement, AbortController>} */
  requestsByTile = new WeakMap();
  /** @type {Map<HTMLElement, () => void>} */
  paintersByTile = new Map();

  /** @param {Query} query @param {OutlineStyle} style @param {L.GridLayerOptions} options */
  constructor(query, style, options) {
    super({
      ...TILE_OPTIONS,
      maxNativeZoom: undefined,
      pane: "results",
      zIndex: 2,
      className: "outlines",
      ...options,
    });
    this.query = query;
    this.style = style;
    this.on("tileunload", ({ tile }) => {
      this.requestsByTile.get(tile)?.abort();
      this.paintersByTile.delete(tile);
    });
  }

  /** Apply a change of the style. Leaflet's `redraw` would request tiles at a fractional zoom. */
  repaintTiles() {
    for (const paintTile of this.paintersByTile.values()) paintTile();
  }

  /** @param {L.Coords} coordinates @param {L.DoneCallback} done */
  createTile({ x, y, z }, done) {
    const { tileSize } = TILE_OPTIONS;
    const canvas = Object.assign(document.createElement("canvas"), {
      width: tileSize,
      height: tileSize,
    });
    const context = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
    const request = new AbortController();
    this.requestsByTile.set(canvas, request);
    // Above zoom 0, each canvas shows a magnified part of a full-resolution tile.
    const scale = 2 ** Math.max(z, 0);
    const sourceTile = { x: Math.floor(x / scale), y: Math.floor(y / scale), z: Math.min(z, 0) };
    fetchData("outlines", { ...this.query, ...sourceTile }, request.signal).then(
      (buffer) => {
        if (request.signal.aborted) return;
        const data = new Int32Array(buffer);
        const paintTile = () => {
          context.reset();
          context.translate(-(x % scale) * tileSize, -(y % scale) * tileSize);
          drawOutlines(context, data, scale, this.style);
        };
        paintTile();
        this.paintersByTile.set(canvas, paintTile);
        canvas.dataset.objects = String(data[0]);
        done(undefined, canvas);
      },
      (error) => request.signal.aborted || done(error, canvas),
    );
    return canvas;
  }
}
