// Records which automatic results a reviewer has seen, so that their marks are not called blind.
import { isTransientError, submitEntry } from "./api.js";
import { getReviewerName } from "./reviewer.js";
import { TILE_OPTIONS } from "./viewport.js";

// Views are kept under this key until they are in the study, which needs a reviewer's name.
const STORAGE_KEY = "unsaved-views";
// The objects of a smaller frame cannot be distinguished.
const MIN_FRAME_SCREEN_PX = 64;

/** @type {Set<string>} The reviewers and frames that this page has already recorded. */
const recordedViews = new Set();
let lastFlush = Promise.resolve();

/** @param {{ id: string, frame?: number }} view A sample, or one of its frames. */
export async function recordResultsView(view) {
  await submitEntry("view_results", view).catch((error) => {
    // A study that cannot be written, such as an archived one, accepts no further marks either.
    if (!isTransientError(error.cause) || !error.cause.status) throw error;
  });
}

/** @returns {string[]} */
function loadUnsavedViews() {
  return JSON.parse(localStorage.getItem(STORAGE_KEY) ?? "[]");
}

async function submitUnsavedViews() {
  if (!getReviewerName()) return;
  for (const view of loadUnsavedViews()) {
    await recordResultsView(JSON.parse(view)).catch((error) => {
      // The server rejects a sample that was undone, or that belongs to another study.
      if (!error.cause || isTransientError(error.cause)) throw error;
    });
    const remainingViews = loadUnsavedViews().filter((other) => other !== view);
    localStorage.setItem(STORAGE_KEY, JSON.stringify(remainingViews));
  }
}

/** Store this browser's unsaved views under the reviewer's name, if there is one. */
export function flushViews() {
  lastFlush = lastFlush.then(submitUnsavedViews, submitUnsavedViews);
  return lastFlush;
}

/**
 * Record a view of each counting frame of `table` that a displayed outline tile overlaps.
 * @param {SlideDetails | undefined} details
 * @param {string} table
 * @param {L.Coords} tile
 */
export function recordOutlineViews(details, table, { x, y, z }) {
  const tileSidePx = TILE_OPTIONS.tileSize / 2 ** z;
  for (const { id, frame, box, table: sampledTable } of details?.counting_frames ?? []) {
    const [left, top, right, bottom] = box.map((value) => value / tileSidePx);
    const overlaps = left < x + 1 && right > x && top < y + 1 && bottom > y;
    const isLegible = (right - left) * TILE_OPTIONS.tileSize >= MIN_FRAME_SCREEN_PX;
    const view = JSON.stringify({ id, frame });
    const key = getReviewerName() + view;
    if (sampledTable !== table || !overlaps || !isLegible || recordedViews.has(key)) continue;
    recordedViews.add(key);
    localStorage.setItem(STORAGE_KEY, JSON.stringify([...new Set(loadUnsavedViews()).add(view)]));
    flushViews();
  }
}
