// The reviewer's name. Each tab has its own, and there is no default that could sign by mistake.
import { createButton, createElement, createForm, getElement, setChildren } from "./dom.js";

const STORAGE_KEY = "reviewer";

const nameInput = getElement("#reviewer-name", HTMLInputElement);
/** @type {string[]} The names in the study's correction log. */
let knownNames = [];
let committedName = sessionStorage.getItem(STORAGE_KEY) ?? "";
/** Dispatches "change" after the user has entered another name. */
export const reviewerEvents = new EventTarget();

/** Return the entered name, spelled as in the study if it differs only in case. */
export function getReviewerName() {
  const name = nameInput.value.trim();
  if (knownNames.includes(name)) return name;
  return knownNames.find((known) => known.toLowerCase() === name.toLowerCase()) ?? name;
}

/** @param {string[]} names */
export function setKnownReviewers(names) {
  if (String(names) === String(knownNames)) return;
  knownNames = names;
  setChildren(
    getElement("#reviewer-names", HTMLDataListElement),
    names.map((value) => createElement("option", { value })),
  );
}

/** @param {string} name */
function commitName(name) {
  nameInput.value = name;
  nameInput.value = getReviewerName();
  sessionStorage.setItem(STORAGE_KEY, nameInput.value);
  if (nameInput.value === committedName) return;
  committedName = nameInput.value;
  reviewerEvents.dispatchEvent(new Event("change"));
}

/**
 * Fill `main` with a prompt for the name, on a page whose content depends on the reviewer.
 * @param {HTMLElement} main
 * @returns {Page}
 */
export function showReviewerPrompt(main) {
  const input = createElement("input", { ariaLabel: "Your name", required: true, maxLength: 200 });
  setChildren(
    main,
    createElement(
      "div.page.summary",
      createElement("h1", "Who is reviewing?"),
      createElement("p.muted", "Marks are stored in the study under the reviewer's name."),
      createElement(
        "div.actions",
        knownNames.map((name) => createButton("", name, () => commitName(name))),
      ),
      createForm(".form", () => commitName(input.value), "Continue", input),
    ),
  );
  return { dependsOnReviewer: true };
}

nameInput.value = committedName;
nameInput.oninput = () => sessionStorage.setItem(STORAGE_KEY, nameInput.value.trim());
nameInput.onchange = () => commitName(nameInput.value);
nameInput.onkeydown = ({ key }) => {
  if (key === "Enter" || key === "Escape") nameInput.blur();
};
