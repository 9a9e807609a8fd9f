// DOM and URL helpers. Strings are inserted only as text nodes, so user data cannot inject markup.

/**
 * Create an element from a "tag.class.class" selector, optional properties, and children.
 * @template {TagName | `${TagName}.${string}`} S
 * @param {S} selector
 * @param {ElementProperties<ElementOf<S>> | Child} [propertiesOrChild]
 * @param {Child[]} children
 * @returns {ElementOf<S>}
 */
export function createElement(selector, propertiesOrChild, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  if (propertiesOrChild?.constructor === Object) {
    const { style, ...properties } = /** @type {ElementProperties<HTMLElement>} */ (
      propertiesOrChild
    );
    Object.assign(element, properties);
    Object.assign(element.style, style);
  } else {
    children.unshift(/** @type {Child} */ (propertiesOrChild));
  }
  return /** @type {ElementOf<S>} */ (setChildren(element, ...children));
}

/**
 * Return the element of index.html that matches a CSS selector.
 * @template {HTMLElement} E
 * @param {string} selector
 * @param {new () => E} type
 */
export function getElement(selector, type) {
  const element = document.querySelector(selector);
  if (!(element instanceof type)) throw new TypeError(`${selector} is not an ${type.name}`);
  return element;
}

/** @param {Child} child @returns {(Node | string)[]} */
function flattenChild(child) {
  if (Array.isArray(child)) return child.flatMap(flattenChild);
  if (child === null || child === undefined || child === false || child === "") return [];
  return [child instanceof Node ? child : String(child)];
}

/**
 * Replace the content of `element` with `children`, and return `element`.
 * @template {HTMLElement} E
 * @param {E} element
 * @param {Child[]} children
 */
export function setChildren(element, ...children) {
  element.replaceChildren(...flattenChild(children));
  return element;
}

/**
 * @param {"" | `.${string}`} classes
 * @param {Child} label
 * @param {() => unknown} onclick
 * @param {string | false} [shortcut] The key to display after the label.
 */
export function createButton(classes, label, onclick, shortcut) {
  const keyHint = shortcut && createElement("kbd", { ariaHidden: "true" }, shortcut);
  return createElement(`button${classes}`, { type: "button", onclick }, label, keyHint);
}

/**
 * Create a form with a submit button. Enter in any of its inputs also submits it.
 * @param {`.${string}`} classes
 * @param {() => unknown} onSubmit
 * @param {string} submitLabel
 * @param {Child[]} children
 */
export function createForm(classes, onSubmit, submitLabel, ...children) {
  /** @param {SubmitEvent} event */
  const onsubmit = (event) => {
    event.preventDefault();
    onSubmit();
  };
  const submitButton = createElement("button.primary", submitLabel);
  return createElement(`form${classes}`, { onsubmit }, children, submitButton);
}

/**
 * @param {string} ariaLabel
 * @param {SelectOption[]} options
 * @param {string} selectedValue
 * @param {(value: string) => void} onChange
 */
export function createSelect(ariaLabel, options, selectedValue, onChange) {
  const optionElements = options.map(([value, label]) =>
    createElement("option", { value, selected: value === selectedValue }, label),
  );
  const select = createElement("select", { ariaLabel }, optionElements);
  select.onchange = () => onChange(select.value);
  return select;
}

/** @param {string[]} headings @param {Child[][]} rows */
export function createTable(headings, rows) {
  const headingCells = headings.map((text) => createElement("th", text));
  const rowElements = rows.map((cells) =>
    createElement(
      "tr",
      cells.map((cell) => createElement("td", cell)),
    ),
  );
  return createElement(
    "table",
    createElement("thead", createElement("tr", headingCells)),
    createElement("tbody", rowElements),
  );
}

/** @param {Definition[]} definitions */
export function createDefinitionList(definitions) {
  const items = definitions.map(([term, text, tooltip]) => [
    createElement("dt", { title: tooltip ?? "" }, term),
    createElement("dd", text),
  ]);
  return createElement("dl", items);
}

/** @param {string} label @param {string} href @param {string} fileName */
export function createDownloadLink(label, href, fileName) {
  return createElement("a.button", { href, download: fileName }, label);
}

/**
 * Format a table value. Numbers get 3 significant digits, or no decimals from 100 upward.
 * @param {Scalar} value
 */
export function formatValue(value) {
  if (value === null || value === undefined) return "";
  if (typeof value === "boolean") return value ? "yes" : "no";
  if (typeof value !== "number") return value;
  const rounding =
    Math.abs(value) >= 100 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 };
  return value.toLocaleString("en", rounding);
}

/** @param {number} count @param {string} noun */
export function formatCount(count, noun) {
  return `${formatValue(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/** @param {unknown} error */
export function getErrorMessage(error) {
  return error instanceof Error ? error.message : String(error);
}

let toastTimer = 0;

/** @param {string} text */
export function showToast(text, isError = false) {
  const toast = setChildren(getElement("#toast", HTMLElement), text);
  toast.hidden = false;
  toast.className = isError ? "error" : "";
  clearTimeout(toastTimer);
  toastTimer = setTimeout(
    () => {
      toast.hidden = true;
    },
    isError ? 9000 : 2500,
  );
}

/**
 * Encode `parameters` as a query string, omitting null, undefined and empty values.
 * @param {Query} parameters
 */
export function buildQueryString(parameters) {
  const entries = Object.entries(parameters).filter(([, value]) => (value ?? "") !== "");
  return String(new URLSearchParams(entries.map(([name, value]) => [name, String(value)])));
}

/** @param {string} page @param {Query} parameters */
export function buildPageUrl(page, parameters = {}) {
  return `#/${page}?${buildQueryString(parameters)}`;
}

/**
 * Merge `parameters` into the current URL, so that the view can be reloaded and shared.
 * @param {Query} parameters
 */
export function updateUrlState(parameters) {
  const [page, queryString] = location.hash.split("?");
  const merged = { ...Object.fromEntries(new URLSearchParams(queryString)), ...parameters };
  history.replaceState(null, "", `${page}?${buildQueryString(merged)}`);
}

/**
 * Encode `value` as JSON for a URL parameter, or as "" if it has no entries.
 * @param {object | undefined} value
 */
export function encodeUrlValue(value = {}) {
  return Object.keys(value).length ? JSON.stringify(value) : "";
}

/**
 * Decode the result of `encodeUrlValue`. Return undefined if `text` is absent or truncated.
 * @param {string | undefined} text
 */
export function decodeUrlValue(text) {
  try {
    return JSON.parse(text ?? "");
  } catch {
    return undefined;
  }
}
