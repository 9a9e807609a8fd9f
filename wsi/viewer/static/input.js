// Rules for the mouse and the keyboard that apply to every page.
import { showToast } from "./dom.js";
import { undoLastAction } from "./undo.js";

const TEXT_CONTROLS = "input:not([type=checkbox], [type=range]), textarea, select, dialog *";
// Controls that save nothing, and may be clicked in quick succession.
const REPEATABLE_CONTROLS = ".repeatable, .leaflet-control a";
// Controls that would discard or ignore unsaved input.
const GUARDED_CONTROLS = "a[href^='#/'], .needs-saved-input";

/**
 * Return whether `event` is the second or a later click of a multiple click.
 * @param {MouseEvent} event
 */
export function isRepeatedClick(event) {
  return event.detail > 1;
}

/** @param {MouseEvent} event @param {Page} page */
function handleClick(event, page) {
  const control = event.target instanceof Element && event.target.closest("a, button");
  if (!(control instanceof HTMLElement)) return;
  // After a mouse click, Enter must go to the page and not to that control.
  if (event.detail) control.blur();
  const warning = control.matches(GUARDED_CONTROLS) && page.getUnsavedWarning?.();
  if (warning) showToast(warning, true);
  // The first click may have replaced the content, so that the second hits something unseen.
  if (warning || (isRepeatedClick(event) && !control.matches(REPEATABLE_CONTROLS))) {
    event.preventDefault();
    event.stopPropagation();
  }
}

/** @param {KeyboardEvent} event @param {Page} page */
function handleKeyDown(event, page) {
  const target = /** @type {Element} */ (event.target);
  // Auto-repeat is ignored, so that a held key cannot save decisions on items not yet seen.
  if (event.repeat && event.key === "Enter") event.preventDefault();
  const activatesControl = event.key === "Enter" && target.matches("a, button, summary");
  if (target.matches(TEXT_CONTROLS) || activatesControl || event.repeat || event.altKey) return;
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  if (event.ctrlKey || event.metaKey) {
    if (key !== "z" || event.shiftKey) return;
    // The browser would also undo the last text input, such as the reviewer's name.
    event.preventDefault();
    undoLastAction();
  } else if (page.handleKey?.(key)) {
    event.preventDefault();
    event.stopPropagation();
  }
}

/** @param {() => Page} getCurrentPage */
export function installInputHandlers(getCurrentPage) {
  addEventListener("click", (event) => handleClick(event, getCurrentPage()), true);
  addEventListener("keydown", (event) => handleKeyDown(event, getCurrentPage()), true);
  addEventListener("beforeunload", (event) => {
    if (getCurrentPage().getUnsavedWarning?.()) event.preventDefault();
  });
  addEventListener("blur", () => getCurrentPage().handleBlur?.());
  addEventListener("focusin", ({ target }) => {
    if (target instanceof Element && target.matches(TEXT_CONTROLS)) getCurrentPage().handleBlur?.();
  });
}
