// The card of a slide, region or core: its measurements and its accept, reject and score buttons.
import { saveCorrection } from "./api.js";
import { buildPageUrl, createButton, createDefinitionList, createElement } from "./dom.js";

/** @param {{ core?: string | null, region?: string | null }} unit */
export function formatUnitName({ core, region }) {
  return [core, region].filter(Boolean).join(", ");
}

/**
 * Save a decision on `unit`. The server rejects it unless `unit` is still current.
 * @param {ReviewUnit} unit
 * @param {string} decision "accept", "reject" or a score.
 * @param {UndoListener} [onUndo]
 */
export function saveDecision(unit, decision, onUndo) {
  const { slide, version } = unit;
  const action = { accept: "accepted", reject: "rejected" }[decision] ?? `scored ${decision}`;
  const description = `${formatUnitName(unit) || slide} ${action}`;
  return saveCorrection("judge", { slide, version, word: decision }, description, onUndo);
}

/** @param {ReviewUnit} unit */
export function getAcceptDecision(unit) {
  return unit.proposal ?? "accept";
}

/**
 * Return the state of `unit` and its short label, for every place that displays them.
 * @param {ReviewUnit} unit
 * @returns {{ state: UnitState, label: string | undefined }}
 */
export function describeState({ status, proposal, review_reason, corrections, is_stale }) {
  if (status === "rejected") return { state: "failed", label: "rejected" };
  if (review_reason) return { state: "to-review", label: proposal ? `${proposal}?` : "to review" };
  if (is_stale) return { state: "waiting", label: proposal ? `${proposal}, outdated` : "outdated" };
  if (corrections) return { state: "reviewed", label: proposal ?? "reviewed" };
  const state = proposal || status === "done" ? "done" : "waiting";
  return { state, label: proposal ?? status?.replaceAll("_", " ") };
}

/** @param {ReviewUnit} unit */
export function createStatusBadge(unit) {
  const { state, label } = describeState(unit);
  return label && createElement(`span.badge.${state}`, label);
}

/**
 * @param {ReviewUnit} unit
 * @param {(decision: string) => unknown} onDecision
 * @param {boolean} showShortcuts Whether the buttons display their keyboard shortcuts.
 */
export function createReviewCard(
  unit,
  onDecision = (decision) => saveDecision(unit, decision),
  showShortcuts = false,
) {
  const isRejected = unit.status === "rejected";
  /** @param {string} score */
  const createScoreButton = (score) => {
    const isBenign = score === "benign";
    const button = createButton(
      isBenign ? ".benign" : "",
      score,
      () => onDecision(score),
      showShortcuts && isBenign && "B",
    );
    button.ariaPressed = String(score === unit.proposal && !isRejected);
    return button;
  };
  const title = [unit.analysis, formatUnitName(unit)].filter(Boolean).join(" · ");
  return createElement(
    "section.review-card",
    createElement("div.row", createElement("h2", title), createStatusBadge(unit)),
    unit.review_reason && createElement("p.notice.warning", unit.review_reason),
    unit.is_stale &&
      createElement("p.notice", "These measurements do not include the latest corrections yet."),
    unit.corrections &&
      createElement(
        `p.notice.${isRejected ? "error" : "success"}`,
        `${unit.reviewed_by}: ${unit.corrections}`,
      ),
    createDefinitionList(
      unit.patient ? [["Patient", unit.patient], ...unit.measurements] : unit.measurements,
    ),
    unit.reference &&
      createElement(
        "a",
        { href: buildPageUrl("compare", { slide: unit.reference, other: unit.slide }) },
        `${unit.slide} beside ${unit.reference}`,
      ),
    unit.is_reviewable && [
      unit.scores && createElement("div.scores", unit.scores.map(createScoreButton)),
      createElement(
        "div.actions",
        unit.can_accept &&
          createButton(
            unit.review_reason ? ".primary" : "",
            `Accept ${unit.proposal ?? ""}`.trim(),
            () => onDecision(getAcceptDecision(unit)),
            showShortcuts && "Enter",
          ),
        createButton(".danger", "Reject", () => onDecision("reject"), showShortcuts && "X"),
      ),
    ],
  );
}
