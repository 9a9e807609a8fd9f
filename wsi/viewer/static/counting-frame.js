// The drawing of a counting frame and its marks.
import { toLatLng } from "./viewport.js";

// The exclusion line extends beyond the frame by this fraction of the frame's height.
const LINE_EXTENSION_FRACTION = 0.3;
const LINE_STYLE = { weight: 2.5, interactive: false };
const UNANALYZED_STYLE = {
  stroke: false,
  fillColor: "#30343c",
  fillOpacity: 0.45,
  interactive: false,
  className: "unanalyzed",
};
const MARK_STYLE = {
  radius: 5,
  color: "#10151c",
  weight: 1.5,
  fillColor: "#ffe100",
  fillOpacity: 1,
  interactive: false,
  className: "mark",
};

/** @param {L.Map} map @param {CountingField} field */
export function drawCountingFrame(map, { box: [left, top, right, bottom], unanalyzed_rings }) {
  const extension = LINE_EXTENSION_FRACTION * (bottom - top);
  const inclusionLine = [
    [left, top],
    [right, top],
    [right, bottom],
  ];
  const exclusionLine = [
    [left, top - extension],
    [left, bottom],
    [right, bottom],
    [right, bottom + extension],
  ];
  const rings = unanalyzed_rings.map((ring) => ring.map(toLatLng));
  if (rings.length) L.polygon(rings, UNANALYZED_STYLE).addTo(map);
  const inclusionStyle = { ...LINE_STYLE, color: "#0a9b4e", dashArray: "8 6" };
  L.polyline(inclusionLine.map(toLatLng), inclusionStyle).addTo(map);
  L.polyline(exclusionLine.map(toLatLng), { ...LINE_STYLE, color: "#d81e2c" }).addTo(map);
}

/** @param {L.LayerGroup} layer @param {Point[]} points */
export function drawMarks(layer, points) {
  layer.clearLayers();
  for (const point of points) L.circleMarker(toLatLng(point), MARK_STYLE).addTo(layer);
}

/**
 * Return whether a point is inside the closed `rings`, by the even-odd rule.
 * @param {Point[][]} rings
 * @param {Point} point
 */
export function containsPoint(rings, [x, y]) {
  const crossings = rings.flatMap((ring) =>
    ring.slice(1).filter(([x2, y2], index) => {
      const [x1, y1] = ring[index];
      return y1 > y !== y2 > y && x < x1 + ((y - y1) * (x2 - x1)) / (y2 - y1);
    }),
  );
  return crossings.length % 2 === 1;
}
