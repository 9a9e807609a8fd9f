// The access token. It is kept out of the address bar, so that links can be bookmarked and shared.
import { createElement, createForm, setChildren } from "./dom.js";

const STORAGE_KEY = "token";
const TOKEN_PATTERN = /^[\w-]+$/;

let token = "";
/** @type {Promise<void> | undefined} */
let pendingSignIn;
/** Dispatches "renewed" after a token has replaced one that expired. */
export const sessionEvents = new EventTarget();

export function getToken() {
  return token;
}

/**
 * Use `candidate` as the token, and return true, if the server accepts it.
 * @param {string | null} candidate
 */
async function tryToken(candidate) {
  if (!candidate || !TOKEN_PATTERN.test(candidate)) return false;
  const response = await fetch(`/${candidate}/api/state`).catch(() => undefined);
  if (!response || response.status === 401) return false;
  token = candidate;
  localStorage.setItem(STORAGE_KEY, token);
  return true;
}

/** Show a dialog until the user enters a valid URL, or opens one in another tab. */
async function promptForToken() {
  const { promise, resolve } = Promise.withResolvers();
  const input = createElement("input", { ariaLabel: "URL from wsi view", autocomplete: "off" });
  const errorLabel = createElement("p.error");
  async function submitInput() {
    if (await tryToken(input.value.trim().replace(/^.*token=([\w-]*).*$/, "$1"))) resolve(null);
    else setChildren(errorLabel, "This is not the URL of the running server.");
  }
  const dialog = createElement(
    "dialog",
    { oncancel: (event) => event.preventDefault(), onclose: () => dialog.showModal() },
    createElement("h1", "Sign in"),
    createElement(
      "p",
      "Paste the URL that wsi view printed, or open it in another tab. This view is kept.",
    ),
    createForm(".form", submitInput, "Continue", input),
    errorLabel,
  );
  const tryStoredToken = async () => {
    if (await tryToken(localStorage.getItem(STORAGE_KEY))) resolve(null);
  };
  addEventListener("storage", tryStoredToken);
  document.body.appendChild(dialog).showModal();
  await promise;
  removeEventListener("storage", tryStoredToken);
  dialog.remove();
}

async function acquireToken() {
  const isRenewal = Boolean(token);
  const urlToken = new URLSearchParams(location.search).get("token");
  history.replaceState(null, "", `/${location.hash}`);
  const hasToken =
    (await tryToken(urlToken)) || (await tryToken(localStorage.getItem(STORAGE_KEY)));
  if (!hasToken) await promptForToken();
  if (isRenewal) sessionEvents.dispatchEvent(new Event("renewed"));
}

/** Obtain a valid token from the URL, from another tab or from the user. */
export function signIn() {
  pendingSignIn ??= acquireToken().finally(() => {
    pendingSignIn = undefined;
  });
  return pendingSignIn;
}
