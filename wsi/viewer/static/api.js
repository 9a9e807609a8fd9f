// HTTP client: reading data, and saving corrections idempotently.
import { buildQueryString, getErrorMessage, showToast } from "./dom.js";
import { getReviewerName } from "./reviewer.js";
import { getToken, signIn } from "./session.js";
import { discardActions, recordAction } from "./undo.js";

const HTTP_BAD_REQUEST = 400;
const HTTP_UNAUTHORIZED = 401;
const HTTP_CONFLICT = 409;

/**
 * The submissions whose outcome is unknown, by content. A retry reuses the request id.
 * @type {Map<string, { requestId: string, isInFlight: boolean }>}
 */
const unconfirmedRequests = new Map();
/** Dispatches "changed" if a request has changed the study, or has found it changed. */
export const studyEvents = new EventTarget();

class HttpError extends Error {
  /** @param {number} status Zero if there was no response. @param {string} message */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/**
 * Return whether the request that raised `error` may succeed if it is repeated.
 * @param {unknown} error
 */
export function isTransientError(error) {
  return error instanceof HttpError && ![HTTP_BAD_REQUEST, HTTP_CONFLICT].includes(error.status);
}

/** @param {string} endpoint @param {Query} parameters */
export function buildApiUrl(endpoint, parameters = {}) {
  return `/${getToken()}/api/${endpoint}?${buildQueryString(parameters)}`;
}

/** @param {string} url @param {RequestInit} options */
async function sendRequest(url, options) {
  /** @param {Error} error */
  const convertNetworkError = (error) => {
    if (error.name === "AbortError") throw error;
    throw new HttpError(0, "The server is not responding. Is wsi view still running?");
  };
  const response = await fetch(url, options).catch(convertNetworkError);
  if (response.status === HTTP_UNAUTHORIZED && url.startsWith(`/${getToken()}/`)) signIn();
  if (!response.ok) throw new HttpError(response.status, await response.text());
  const isJson = response.headers.get("Content-Type") === "application/json";
  return (isJson ? response.json() : response.arrayBuffer()).catch(convertNetworkError);
}

/**
 * @template {keyof GetResponses} E
 * @param {E} endpoint
 * @param {Query} [parameters]
 * @param {AbortSignal} [signal]
 * @returns {Promise<GetResponses[E]>}
 */
export function fetchData(endpoint, parameters, signal) {
  return sendRequest(buildApiUrl(endpoint, parameters), { signal });
}

/** @param {string} endpoint @param {object} body */
export function postJson(endpoint, body = {}) {
  const headers = { "Content-Type": "application/json" };
  return sendRequest(buildApiUrl(endpoint), {
    method: "POST",
    headers,
    body: JSON.stringify(body),
  });
}

/**
 * Append to the correction log as the reviewer, and return the ids of the new entries.
 * @param {string} endpoint
 * @param {object} parameters
 * @returns {Promise<string[]>}
 */
export async function submitEntry(endpoint, parameters) {
  const body = { who: getReviewerName(), ...parameters };
  if (!body.who)
    throw new Error("Not saved: enter your name in the Reviewer box at the top right.");
  const key = JSON.stringify([endpoint, body]);
  const previous = unconfirmedRequests.get(key);
  if (previous?.isInFlight) throw new DOMException("Duplicate request", "AbortError");
  const request = {
    requestId: previous?.requestId ?? crypto.randomUUID().slice(-12),
    isInFlight: true,
  };
  unconfirmedRequests.set(key, request);
  try {
    const ids = await postJson(endpoint, { ...body, request_id: request.requestId });
    unconfirmedRequests.delete(key);
    return ids;
  } catch (cause) {
    if (!isTransientError(cause)) unconfirmedRequests.delete(key);
    const isAnswered = cause instanceof HttpError && cause.status > 0;
    const outcome = isAnswered ? "Not saved" : "Not confirmed, try again";
    throw new Error(`${outcome}: ${getErrorMessage(cause)}`, { cause });
  } finally {
    request.isInFlight = false;
    studyEvents.dispatchEvent(new Event("changed"));
  }
}

/**
 * Save a correction, and add it to the undo history.
 * @param {string} endpoint
 * @param {object} parameters
 * @param {string} description Shown in the confirmation.
 * @param {UndoListener} [onUndo]
 */
export async function saveCorrection(endpoint, parameters, description, onUndo) {
  const submission = submitEntry(endpoint, parameters);
  // The action is recorded at once, so that Undo during the request reverts this correction.
  const action = { description, scope: submission, revert };

  function revert() {
    const request = submitUndo();
    return Promise.all([request, onUndo?.(request)]);
  }

  async function submitUndo() {
    const ids = await submission;
    await submitEntry("undo", { ids }).catch((error) => {
      if (!error.cause || isTransientError(error.cause)) recordAction(action);
      throw error;
    });
    showToast(`Undone: ${description}`);
  }

  recordAction(action);
  await submission.catch((error) => {
    discardActions(submission);
    throw error;
  });
  showToast(`Saved: ${description}`);
}
