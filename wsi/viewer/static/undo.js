// The undo history of the current page: saved corrections and unsaved steps, in one sequence.
import { getElement } from "./dom.js";

/**
 * @typedef {object} Action
 * @property {string} description
 * @property {() => unknown} revert
 * @property {object} [scope] The tool or field to which an unsaved step belongs.
 */

const undoButton = getElement("#undo", HTMLButtonElement);
/** @type {Action[]} */
let actions = [];

/** @param {Action[]} newActions */
function setActions(newActions) {
  actions = newActions;
  const description = actions.at(-1)?.description;
  undoButton.disabled = !description;
  undoButton.title = description ? `Undo: ${description} (Ctrl+Z)` : "Nothing to undo on this page";
}

/** @param {Action} action */
export function recordAction(action) {
  setActions([...actions, action]);
}

/** @param {object} [scope] Omit it to discard all actions. */
export function discardActions(scope) {
  setActions(scope ? actions.filter((action) => action.scope !== scope) : []);
}

export async function undoLastAction() {
  const action = actions.at(-1);
  setActions(actions.slice(0, -1));
  await action?.revert();
}

undoButton.onclick = undoLastAction;
