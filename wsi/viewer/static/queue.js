// The review queue: shows one item at a time to accept, score or reject, by mouse or keyboard.
import { fetchData } from "./api.js";
import { findCoreAt } from "./cores.js";
import {
  buildPageUrl,
  createButton,
  createDefinitionList,
  createElement,
  formatCount,
  getElement,
  getErrorMessage,
  setChildren,
} from "./dom.js";
import { QueueViewport } from "./queue-viewport.js";
import {
  createReviewCard,
  formatUnitName,
  getAcceptDecision,
  saveDecision,
} from "./review-card.js";
import { ScoreEntry } from "./score-entry.js";

// A decision sooner than this after the previous one is a repeated input, not a review.
const MIN_DECISION_INTERVAL_MS = 400;
/** @type {Definition[]} */
const SHORTCUTS = [
  ["3 then 4", "Score 3+4"],
  ["N, P", "Next, previous"],
  ["+, −, arrows", "Zoom and pan"],
  ["H", "Hide the layers"],
  ["Ctrl+Z", "Undo"],
];

/**
 * Return the unit of `item`. A core is found by its position, because its name may have changed.
 * @param {SlideDetails} details
 * @param {QueueItem} item
 */
function findUnit({ cores, units }, { analysis, region, core_at }) {
  const core = core_at && findCoreAt(cores, core_at);
  return units.find(
    (unit) => unit.analysis === analysis && unit.region === region && unit.core === core,
  );
}

/**
 * @param {Queue} queue The current state of the queue.
 * @param {string | false} progress The totals of the pass that has ended, if there was one.
 */
function createSummary({ items, unfinished_count }, progress) {
  const emptyTitle = unfinished_count ? "Nothing to review yet" : "Nothing needs review";
  return createElement(
    "div.page.summary",
    createElement("h1", progress ? "End of the queue" : emptyTitle),
    progress && createElement("p.muted", progress),
    unfinished_count > 0 &&
      createElement(
        "p.notice.warning",
        `The measurements of ${formatCount(unfinished_count, "slide")} are not finished, `,
        "so more results may need review.",
      ),
    createElement(
      "div.actions",
      createElement(
        "a.button.primary",
        { href: getElement("#slides-tab", HTMLAnchorElement).hash },
        "Slides",
      ),
      items.length > 0 &&
        createElement(
          "a.button",
          { href: buildPageUrl("queue") },
          `Review ${items.length} flagged`,
        ),
      createElement(
        "a.button",
        { href: buildPageUrl("queue", { every: 1 }) },
        "Review all results",
      ),
    ),
  );
}

/** @implements {Page} */
class QueuePage {
  viewport = new QueueViewport();
  sidebar = createElement("aside");
  cardArea = createElement("fieldset");
  scoreEntry = new ScoreEntry();
  index = 0;
  /** Settles when the running load or save has ended. */
  pendingTask = Promise.resolve();
  taskCount = 0;
  /** @type {Set<number>} */
  reviewedIndices = new Set();
  /** @type {ReviewUnit | undefined} The unit whose card is displayed. */
  unit;

  /** @param {HTMLElement} main @param {Query} query @param {QueueItem[]} items */
  constructor(main, query, items) {
    this.main = main;
    this.query = query;
    this.items = items;
  }

  /**
   * Run `task` after the pending ones. No decision is accepted until all have ended.
   * @param {() => Promise<unknown>} task
   */
  async runExclusively(task) {
    this.taskCount++;
    this.cardArea.disabled = true;
    const result = this.pendingTask.then(() => this.main.isConnected && task());
    this.pendingTask = Promise.allSettled([result]).then(() => {
      this.cardArea.disabled = --this.taskCount > 0;
    });
    await result;
  }

  /** @param {number} index Equal to the item count for the summary at the end. */
  async loadItem(index) {
    this.index = index;
    this.unit = undefined;
    if (index === this.items.length) return this.loadSummary();
    const item = this.items[index];
    if (!this.sidebar.isConnected) {
      setChildren(this.main, createElement("div.split-view", this.viewport.element, this.sidebar));
    }
    try {
      const details = await fetchData("slide", { slide: item.slide });
      await this.viewport.showItem(
        details,
        item.analysis,
        findUnit(details, item)?.core ?? undefined,
      );
      this.renderItem(details);
    } catch (error) {
      this.viewport.close();
      this.renderSidebar(
        createElement("p.notice.error", `This item cannot be loaded. ${getErrorMessage(error)}`),
        createButton("", "Try again", () => this.openItem(index)),
      );
    }
  }

  async loadSummary() {
    this.viewport.close();
    setChildren(this.main);
    const reviewedCount = this.reviewedIndices.size;
    const progress =
      this.items.length > 0 &&
      `${reviewedCount} reviewed, ${this.items.length - reviewedCount} skipped.`;
    setChildren(this.main, createSummary(await fetchData("queue"), progress));
  }

  /** @param {number} index */
  async openItem(index) {
    if (index < 0 || index > this.items.length) return;
    this.scoreEntry.clear();
    await this.runExclusively(() => this.loadItem(index));
  }

  /** @param {SlideDetails} details */
  renderItem(details) {
    const unit = findUnit(details, this.items[this.index]);
    this.unit = unit;
    this.viewport.current?.layerPanel.update(details, unit?.core);
    const reason = details.unfinished.join("; ") || "it was removed after the queue was opened";
    this.renderSidebar(
      unit
        ? createReviewCard(unit, (decision) => this.submitDecision(decision), true)
        : createElement("p.notice.warning", `This result is not available: ${reason}.`),
    );
  }

  /** @param {Child[]} content The card, or a message in its place. */
  renderSidebar(...content) {
    const { index, items, unit } = this;
    const { slide } = items[index];
    const href = buildPageUrl("slide", { slide, core: unit?.core });
    const title = [slide, unit && formatUnitName(unit)].filter(Boolean).join(" · ");
    setChildren(
      this.sidebar,
      createElement(
        "section",
        createElement(
          "div.row",
          createElement("span.muted.position", `${index + 1} of ${items.length}`),
          this.scoreEntry.element,
          createElement("span.spacer"),
          createButton(".repeatable", "Previous", () => this.openItem(index - 1)),
          createButton(".repeatable", "Skip", () => this.openItem(index + 1)),
        ),
        createElement("progress", { max: items.length, value: this.reviewedIndices.size }),
        createElement("h1", createElement("a", { href }, title)),
      ),
      setChildren(this.cardArea, unit ? content : createElement("section", content)),
      createElement(
        "section",
        createElement("h2", "Shortcuts"),
        createDefinitionList(SHORTCUTS.slice(unit?.scores ? 0 : 1)),
      ),
      this.viewport.current?.layerPanel.element,
    );
  }

  async refresh() {
    await this.pendingTask;
    if (!this.items.length) {
      this.items = (await fetchData("queue", this.query)).items;
      return this.openItem(0);
    }
    const { index, pendingTask } = this;
    if (!this.unit) return this.openItem(index);
    const details = await fetchData("slide", { slide: this.items[index].slide });
    // An item that was opened during the request has newer data.
    if (pendingTask === this.pendingTask && this.main.isConnected) this.renderItem(details);
  }

  /** @param {string} decision */
  async submitDecision(decision) {
    const { index, unit } = this;
    this.scoreEntry.clear();
    if (this.taskCount || !unit) return;
    await this.runExclusively(async () => {
      const minInterval = new Promise((resolve) => setTimeout(resolve, MIN_DECISION_INTERVAL_MS));
      await saveDecision(unit, decision, (request) => this.reopenAfterUndo(index, request));
      this.reviewedIndices.add(index);
      await this.loadItem(index + 1);
      await minInterval;
    });
  }

  /**
   * Disable the card until `undoRequest` ends, because a score typed meanwhile is not meant for it.
   * @param {number} index Of the item whose decision is being undone.
   * @param {Promise<void>} undoRequest
   */
  reopenAfterUndo(index, undoRequest) {
    this.scoreEntry.clear();
    return this.runExclusively(async () => {
      await undoRequest;
      this.reviewedIndices.delete(index);
      await this.loadItem(index);
    });
  }

  handleBlur() {
    this.scoreEntry.clear();
  }

  /** @param {string} key */
  handleKey(key) {
    if (key === "n" || key === "p") this.openItem(this.index + (key === "n" ? 1 : -1));
    else if (key === "h") this.viewport.current?.layerPanel.toggleVisibility();
    else if (key === "Escape" || key === "Backspace") this.scoreEntry.clear();
    else if (/^\d$/.test(key)) this.handleDigit(key);
    // The "+" of a typed "3+4" must not zoom the viewport.
    else if (key === "+") return Boolean(this.scoreEntry.primaryPattern);
    else return this.handleDecisionKey(key);
    return true;
  }

  /** @param {string} digit */
  async handleDigit(digit) {
    const { unit, taskCount } = this;
    if (!taskCount && !(unit?.scores && unit.is_reviewable)) return;
    const score = this.scoreEntry.enterDigit(digit, taskCount ? undefined : unit?.version);
    if (score) await this.submitDecision(score);
  }

  /** @param {string} key */
  handleDecisionKey(key) {
    const { unit } = this;
    if (!unit?.is_reviewable) return false;
    if (key === "Enter" && unit.can_accept && !this.scoreEntry.primaryPattern)
      this.submitDecision(getAcceptDecision(unit));
    else if (key === "x") this.submitDecision("reject");
    else if (key === "b" && unit.scores) this.submitDecision("benign");
    else return false;
    return true;
  }

  dispose() {
    this.viewport.close();
  }
}

/** @type {PageOpener} */
export async function openQueuePage(main, { slide, every }) {
  const query = { slide, every };
  const page = new QueuePage(main, query, (await fetchData("queue", query)).items);
  await page.openItem(0);
  return page;
}
