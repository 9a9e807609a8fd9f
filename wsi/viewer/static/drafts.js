// Background upload of unsaved marks to the study. Uploads are retried until the server responds.
import { isTransientError, postJson } from "./api.js";
import { getErrorMessage, showToast } from "./dom.js";

const RETRY_INTERVAL_MS = 2000;
const TAB_ID = crypto.randomUUID();

/** @type {Map<string, MarksRequest>} The latest draft of each field that is not stored yet. */
const pendingDrafts = new Map();
let lastUpload = Promise.resolve();
let retryTimer = 0;

async function uploadPendingDrafts() {
  for (const [key, draft] of pendingDrafts) {
    try {
      await postJson("draft", draft);
    } catch (error) {
      showToast(`Your latest marks are not stored yet. ${getErrorMessage(error)}`, true);
      if (isTransientError(error)) {
        clearTimeout(retryTimer);
        retryTimer = setTimeout(flushDrafts, RETRY_INTERVAL_MS);
        return;
      }
    }
    if (pendingDrafts.get(key) === draft) pendingDrafts.delete(key);
  }
}

/** Upload the pending drafts. Uploads run in sequence, so an older draft cannot win. */
export function flushDrafts() {
  lastUpload = lastUpload.then(uploadPendingDrafts);
  return lastUpload;
}

/** @param {MarksRequest} marks @param {string} draftVersion Of the draft that the page loaded. */
export function storeDraft(marks, draftVersion) {
  const draft = { ...marks, draft_version: draftVersion, tab_id: TAB_ID };
  pendingDrafts.set(JSON.stringify([draft.id, draft.who, draft.frame]), draft);
  flushDrafts();
}

addEventListener("beforeunload", (event) => {
  if (pendingDrafts.size) event.preventDefault();
});
