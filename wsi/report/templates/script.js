const collator = new Intl.Collator(undefined, { numeric: true });

/** @param {HTMLTableCellElement} cell */
function getSortKey(cell) {
  return cell.dataset.value ? Number(cell.dataset.value) : cell.textContent.trim();
}

/** @param {HTMLTableCellElement} heading */
function sortByColumn(heading) {
  const table = /** @type {HTMLTableElement} */ (heading.closest("table"));
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  for (const other of table.querySelectorAll("th")) other.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  const body = table.tBodies[0];
  const entries = [...body.rows].map((row) => ({
    row,
    key: getSortKey(row.cells[heading.cellIndex]),
  }));
  // Empty cells sort last in both directions.
  entries.sort(
    ({ key: a }, { key: b }) =>
      Number(a === "") - Number(b === "") ||
      sign * (typeof a === "number" ? a - Number(b) : collator.compare(a, String(b))),
  );
  body.append(...entries.map(({ row }) => row));
}

for (const heading of document.querySelectorAll("th")) {
  if (heading.closest(".sortable")) heading.onclick = () => sortByColumn(heading);
}
for (const checkbox of document.querySelectorAll("input")) {
  if (!checkbox.dataset.layer) continue;
  checkbox.onchange = () => {
    const page = checkbox.closest(".page") ?? document;
    for (const shape of page.querySelectorAll(`svg [data-layer="${checkbox.dataset.layer}"]`)) {
      if (shape instanceof SVGElement) shape.style.display = checkbox.checked ? "" : "none";
    }
  };
}
