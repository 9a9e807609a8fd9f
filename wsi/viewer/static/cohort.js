// The Slides page: a sortable, filterable cohort table. Slides that need review are listed first.
import { buildApiUrl, fetchData } from "./api.js";
import {
  buildPageUrl,
  createButton,
  createElement,
  createSelect,
  decodeUrlValue,
  encodeUrlValue,
  formatCount,
  formatValue,
  getElement,
  setChildren,
  updateUrlState,
} from "./dom.js";
import { parseFilter, parseNumber } from "./filters.js";

/** @typedef {{ values: Record<string, Scalar>, status: string, reviewCount: number, hasThumbnail: boolean }} CohortRow */

const PAGE_SIZE = 50;
const STATUS_ORDER = ["to review", "failed", "waiting", "running", "reviewed", "done"];
const collator = new Intl.Collator(undefined, { numeric: true });
const URL_STORAGE_KEY = "cohort URL";

// The Slides tab returns to the filters, sort order and columns that were last used in this tab.
const slidesTab = getElement("#slides-tab", HTMLAnchorElement);
slidesTab.href = sessionStorage.getItem(URL_STORAGE_KEY) ?? slidesTab.hash;

/** @param {Cohort} cohort @returns {CohortRow[]} */
function buildRows(cohort) {
  return cohort.review_counts.map((reviewCount, index) => {
    const row = Object.fromEntries(cohort.columns.map(({ name, values }) => [name, values[index]]));
    let status = String(row.status);
    if (reviewCount) status = "to review";
    else if (status === "done" && row.reviewed) status = "reviewed";
    return {
      values: { ...row, status },
      status,
      reviewCount,
      hasThumbnail: cohort.has_thumbnail[index],
    };
  });
}

/**
 * Return a row comparator. Missing values sort last in both directions.
 * @param {string} sort A column name, prefixed with "-" for descending order.
 * @param {CohortColumn[]} columns
 * @returns {(first: CohortRow, second: CohortRow) => number}
 */
function createComparator(sort, columns) {
  const name = sort.replace(/^-/, "");
  const sign = sort.startsWith("-") ? -1 : 1;
  const isNumber = columns.some((column) => column.name === name && column.is_number);
  /** @param {CohortRow} row */
  const getSortKey = ({ status, values }) => {
    if (name === "status") return STATUS_ORDER.indexOf(status);
    const key = isNumber ? parseNumber(values[name]) : values[name];
    return Number.isNaN(key) ? null : (key ?? null);
  };
  return (first, second) => {
    const [a, b] = [getSortKey(first), getSortKey(second)];
    if (a === null || b === null) return Number(a === null) - Number(b === null);
    return sign * (typeof a === "string" ? collator.compare(a, String(b)) : Number(a) - Number(b));
  };
}

/** @param {CohortRow} row @param {CohortColumn[]} columns Starting with slide and status. */
function createRowElement({ values, status, reviewCount, hasThumbnail }, columns) {
  const { slide } = values;
  const href = buildPageUrl("slide", { slide });
  const thumbnail =
    hasThumbnail &&
    createElement("img", { loading: "lazy", alt: "", src: buildApiUrl("thumbnail", { slide }) });
  const galleryLink =
    Number(values.n_cores) > 0 &&
    createElement("a.secondary", { href: buildPageUrl("cores", { slide }) }, "cores");
  const note = values.error ?? values.needs_review ?? values.corrections ?? values.warnings;
  const badge = createElement(
    `span.badge.${status.replace(" ", "-")}`,
    reviewCount > 1 ? `${reviewCount} to review` : status,
  );
  return createElement(
    "tr",
    createElement("td.thumbnail", createElement("a", { href, tabIndex: -1 }, thumbnail)),
    createElement("td.name", createElement("a", { href }, slide), galleryLink),
    createElement(
      "td",
      reviewCount ? createElement("a", { href: buildPageUrl("queue", { slide }) }, badge) : badge,
      note && createElement("div.note", { title: String(note) }, note),
    ),
    columns
      .slice(2)
      .map(({ name, is_number }) =>
        createElement(is_number ? "td.number" : "td", formatValue(values[name])),
      ),
  );
}

/** @type {PageOpener} */
export async function openCohortPage(main, parameters) {
  /** @type {Cohort} */
  let cohort;
  /** @type {CohortRow[]} */
  let rows;
  let sort = parameters.sort ?? "status";
  let rowLimit = PAGE_SIZE;
  /** @type {string[]} */
  let extraColumns = decodeUrlValue(parameters.columns) ?? [];
  /** @type {Record<string, string>} */
  const initialFilters = decodeUrlValue(parameters.filters) ?? {};
  const filters = new Map(Object.entries(initialFilters));
  const head = createElement("thead");
  const body = createElement("tbody");
  const countLabel = createElement("span.muted");
  const footer = createElement("p");
  const columnMenu = createElement("span");
  const filterNotice = createElement("p.notice.error");

  function getVisibleColumns() {
    // Added columns come first, where they are visible without scrolling.
    const names = new Set(["slide", "status", ...extraColumns, ...cohort.default_columns]);
    return [...names].flatMap((name) => cohort.columns.filter((column) => column.name === name));
  }

  function renderRows() {
    const columns = getVisibleColumns();
    const predicates = columns.map(({ name, is_number }) =>
      parseFilter(filters.get(name) ?? "", is_number),
    );
    const matchingRows = rows.filter((row) =>
      columns.every(({ name }, index) => predicates[index]?.(row.values[name]) ?? true),
    );
    matchingRows.sort(createComparator(sort, columns));
    const invalidLabels = columns
      .filter((_, index) => !predicates[index])
      .map(({ label }) => label);
    setChildren(
      filterNotice,
      `The filter of ${invalidLabels.join(" and ")} is not applied. `,
      "Write a number, a comparison or a range: 341, >10,000, <=0.5 or 2..9.",
    ).hidden = !invalidLabels.length;
    setChildren(
      body,
      matchingRows.slice(0, rowLimit).map((row) => createRowElement(row, columns)),
    );
    const prefix = matchingRows.length < rows.length ? `${matchingRows.length} of ` : "";
    setChildren(countLabel, prefix, formatCount(rows.length, "slide"));
    setChildren(
      footer,
      matchingRows.length > rowLimit && createButton("", "Show more", showMoreRows),
    );
    const activeFilters = [...filters].filter(([, filter]) => filter);
    updateUrlState({
      sort,
      filters: encodeUrlValue(Object.fromEntries(activeFilters)),
      columns: encodeUrlValue(extraColumns),
    });
    slidesTab.href = location.hash;
    sessionStorage.setItem(URL_STORAGE_KEY, location.hash);
  }

  function showMoreRows() {
    rowLimit += 2 * PAGE_SIZE;
    renderRows();
  }

  /** @param {CohortColumn} column */
  function createHeadingCell({ name, label, description, is_number }) {
    const toggleSort = () => {
      sort = sort === name ? `-${name}` : name;
      renderTable();
    };
    const removeButton = createButton(".plain.remove", "×", () => removeColumn(name));
    removeButton.ariaLabel = `Remove the column ${label}`;
    const ariaSort = { [name]: "ascending", [`-${name}`]: "descending" }[sort] ?? null;
    return createElement(
      is_number ? "th.number" : "th",
      { title: description, ariaSort },
      createButton(".plain.repeatable", label, toggleSort),
      extraColumns.includes(name) && removeButton,
    );
  }

  /** @param {CohortColumn} column */
  function createFilterCell({ name, label, is_number }) {
    /** @param {string} filter */
    const setFilter = (filter) => {
      filters.set(name, filter.trim());
      renderRows();
    };
    const ariaLabel = `Filter by ${label}`;
    const value = filters.get(name) ?? "";
    if (name === "status") {
      /** @type {SelectOption[]} */
      const options = STATUS_ORDER.map((status) => [status, status]);
      return createElement(
        "td",
        createSelect(ariaLabel, [["", "any"], ...options], value, setFilter),
      );
    }
    const input = createElement("input", {
      ariaLabel,
      value,
      placeholder: is_number ? ">5, 2..9" : "filter",
    });
    const updateValidity = () => {
      input.ariaInvalid = String(!parseFilter(input.value.trim(), is_number));
    };
    input.oninput = () => {
      updateValidity();
      setFilter(input.value);
    };
    updateValidity();
    return createElement("td", input);
  }

  /** @param {string} name */
  function addColumn(name) {
    extraColumns = [name, ...extraColumns];
    renderTable();
    head.closest(".panel")?.scrollTo({ left: 0 });
  }

  /** @param {string} name */
  function removeColumn(name) {
    extraColumns = extraColumns.filter((other) => other !== name);
    filters.delete(name);
    if (sort.replace(/^-/, "") === name) sort = "status";
    renderTable();
  }

  function renderTable() {
    const columns = getVisibleColumns();
    setChildren(
      head,
      createElement("tr", createElement("th"), columns.map(createHeadingCell)),
      createElement("tr.filters", createElement("td"), columns.map(createFilterCell)),
    );
    /** @type {SelectOption[]} */
    const options = cohort.columns
      .filter((column) => !columns.includes(column))
      .map(({ name, label }) => [name, label]);
    setChildren(
      columnMenu,
      createSelect("Add a column", [["", "Add a column…"], ...options], "", addColumn),
    );
    renderRows();
  }

  async function refresh() {
    cohort = await fetchData("cohort");
    // The user may have left during the request, and the URL then belongs to another page.
    if (!main.isConnected) return;
    rows = buildRows(cohort);
    // Rebuilding the table head would take the focus from a filter that is being edited.
    if (head.contains(document.activeElement)) renderRows();
    else renderTable();
  }

  await refresh();
  const titleBar = createElement(
    "div.title-bar",
    createElement("h1", "Slides"),
    countLabel,
    createElement("span.spacer"),
    columnMenu,
  );
  const table = createElement("div.panel", createElement("table.cohort", head, body));
  setChildren(main, createElement("div.page", titleBar, filterNotice, table, footer));
  const footerObserver = new IntersectionObserver(([entry]) => {
    if (entry.isIntersecting && footer.firstChild) showMoreRows();
  });
  footerObserver.observe(footer);
  return { refresh, dispose: () => footerObserver.disconnect() };
}
