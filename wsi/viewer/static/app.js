// Application shell: the header, routing, and polling for changes to the study.
import { openAgreementPage } from "./agreement.js";
import { fetchData, postJson, studyEvents } from "./api.js";
import { openCohortPage } from "./cohort.js";
import { openComparisonPage } from "./comparison.js";
import { openCompartmentsPage } from "./compartments.js";
import { openCorrectionsPage } from "./corrections.js";
import { openCountingPage } from "./counting.js";
import {
  buildPageUrl,
  createButton,
  createElement,
  getElement,
  getErrorMessage,
  setChildren,
  showToast,
} from "./dom.js";
import { openGalleryPage } from "./gallery.js";
import { installInputHandlers } from "./input.js";
import { openQueuePage } from "./queue.js";
import { reviewerEvents, setKnownReviewers } from "./reviewer.js";
import { sessionEvents, signIn } from "./session.js";
import { openSlidePage } from "./slide.js";
import { discardActions } from "./undo.js";
import { openValidationPage } from "./validation.js";

/** @type {Record<string, [openPage: PageOpener, navigationTab: string]>} */
const ROUTES = {
  slides: [openCohortPage, "slides"],
  slide: [openSlidePage, "slides"],
  cores: [openGalleryPage, "slides"],
  compare: [openComparisonPage, "slides"],
  compartments: [openCompartmentsPage, "compartments"],
  queue: [openQueuePage, "queue"],
  corrections: [openCorrectionsPage, "corrections"],
  validation: [openValidationPage, "validation"],
  count: [openCountingPage, "validation"],
  agreement: [openAgreementPage, "validation"],
};
const BUSY_POLL_INTERVAL_MS = 700;
const IDLE_POLL_INTERVAL_MS = 3000;

const activity = getElement("#activity", HTMLElement);
/** @type {Page} */
let currentPage = {};
/** @type {string | undefined} The version of the study when `currentPage` last loaded its data. */
let displayedVersion;
/** @type {ServerState | undefined} */
let serverState;
let pollTimer = 0;
let lastPoll = Promise.resolve();

async function openCurrentRoute() {
  const [path, queryString] = location.hash.slice(2).split("?");
  if (!Object.hasOwn(ROUTES, path)) {
    const slide = serverState?.standalone_slide;
    return location.replace(slide ? buildPageUrl("slide", { slide }) : buildPageUrl("slides"));
  }
  const [openPage, navigationTab] = ROUTES[path];
  const main = createElement("main");
  const version = serverState?.version;
  currentPage.dispose?.();
  currentPage = {};
  discardActions();
  getElement("main", HTMLElement).replaceWith(main);
  for (const anchor of getElement("nav", HTMLElement).querySelectorAll("a")) {
    anchor.ariaCurrent = anchor.id === `${navigationTab}-tab` ? "page" : null;
  }
  try {
    const page = await openPage(main, Object.fromEntries(new URLSearchParams(queryString)));
    // The user may have navigated elsewhere while the page was loading.
    if (!main.isConnected) return page.dispose?.();
    currentPage = page;
    displayedVersion = version;
  } catch (error) {
    const notice = createElement("p.notice.error", getErrorMessage(error));
    const actions = createElement("div", createButton("", "Try again", openCurrentRoute));
    setChildren(main, createElement("div.page", notice, actions));
  }
}

async function updateFromServer() {
  const page = currentPage;
  try {
    if (document.hidden && serverState) return;
    const state = await fetchData("state");
    serverState = state;
    renderHeader(state);
    if (state.version !== displayedVersion) await page.refresh?.();
    if (page === currentPage) displayedVersion = state.version;
  } catch (error) {
    setChildren(activity, createElement("span.error", getErrorMessage(error)));
  } finally {
    const isBusy =
      serverState?.is_measuring || serverState?.is_writing || serverState?.training.phase;
    clearTimeout(pollTimer);
    pollTimer = setTimeout(pollServer, isBusy ? BUSY_POLL_INTERVAL_MS : IDLE_POLL_INTERVAL_MS);
  }
}

/** Update the header and the page. Polls run in sequence, so an older response cannot win. */
function pollServer() {
  lastPoll = lastPoll.then(updateFromServer);
  return lastPoll;
}

/** @param {ServerState} state */
function renderHeader(state) {
  const { title, review_count, error } = state;
  document.title = `${title} · wsi`;
  document.body.classList.toggle("standalone", Boolean(state.standalone_slide));
  setChildren(getElement("#title", HTMLElement), title);
  setKnownReviewers(state.reviewers);
  setChildren(getElement("#review-count", HTMLElement), review_count).hidden = !review_count;
  if (state.is_measuring || state.training.phase) {
    const text = state.training.phase ? "Updating compartments…" : "Updating measurements…";
    setChildren(activity, createElement("span.busy", text));
    return;
  }
  const requestMeasurement = () => postJson("measure").then(pollServer);
  setChildren(
    activity,
    error && createElement("span.error", { title: error }, error),
    state.is_stale && createButton("", "Update measurements", requestMeasurement),
  );
}

/**
 * Reopen the page if a link to it is clicked, for which the browser dispatches no hashchange.
 * @param {MouseEvent} event
 */
function handleLinkClick({ target, ctrlKey, metaKey, shiftKey }) {
  const anchor = target instanceof Element && target.closest("a");
  if (anchor && anchor.href === location.href && !(ctrlKey || metaKey || shiftKey)) {
    openCurrentRoute();
  }
}

addEventListener("unhandledrejection", (event) => {
  event.preventDefault();
  if (event.reason.name !== "AbortError") showToast(getErrorMessage(event.reason), true);
});
await signIn();
await pollServer();
installInputHandlers(() => currentPage);
addEventListener("hashchange", openCurrentRoute);
addEventListener("click", handleLinkClick);
document.addEventListener("visibilitychange", pollServer);
studyEvents.addEventListener("changed", pollServer);
// The URLs of images contain the token, so the page is rebuilt with the new one.
sessionEvents.addEventListener("renewed", () => pollServer().then(openCurrentRoute));
reviewerEvents.addEventListener("change", () => {
  if (currentPage.dependsOnReviewer) openCurrentRoute();
});
openCurrentRoute();
