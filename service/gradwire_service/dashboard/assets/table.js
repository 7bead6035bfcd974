// A table that is updated in place, so that focus and selection outlast each refresh.

import { button, h, setChildren, setText } from "./dom.js";

/**
 * Each column is `{ title, cell(item), class, sortKey(item) }`, and only those with a `sortKey`
 * can be sorted by. `keyOf(item)` says which row is whose. Rows past the first `most` are shown on
 * request.
 */
export function liveTable(label, columns, keyOf, most = Infinity) {
  const body = h("tbody");
  const headers = columns.map((column) => {
    const title = column.sortKey ? button(column.title, () => sortBy(column)) : column.title;
    return h("th", { scope: "col", class: column.class }, title);
  });
  const table = h("table", { "aria-label": label }, h("thead", {}, h("tr", {}, headers)), body);
  const showAll = button("", expand, { class: "show-all", hidden: true });
  let rows = new Map();
  let items = [];
  let order = null;

  function sortBy(column) {
    order = { column, sign: order?.column === column ? -order.sign : 1 };
    headers.forEach((header) => header.removeAttribute("aria-sort"));
    headers[columns.indexOf(column)].ariaSort = order.sign > 0 ? "ascending" : "descending";
    update(items);
  }

  function expand() {
    most = Infinity;
    update(items);
  }

  function update(fresh) {
    items = fresh;
    const focused = document.activeElement;
    const sorted = order ? items.toSorted(comparing(order.column.sortKey, order.sign)) : items;
    rows = new Map(sorted.slice(0, most).map((item) => [keyOf(item), fill(item)]));
    showAll.hidden = items.length <= most;
    setText(showAll, showAll.hidden ? "" : `Show ${items.length - most} more`);
    const wanted = [...rows.values()];
    if (wanted.length !== body.rows.length || wanted.some((row, i) => row !== body.rows[i])) {
      body.replaceChildren(...wanted);
      if (body.contains(focused)) focused.focus({ preventScroll: true });
    }
  }

  function fill(item) {
    const emptyCell = (column) => h("td", { class: column.class });
    const row = rows.get(keyOf(item)) ?? h("tr", {}, columns.map(emptyCell));
    columns.forEach((column, i) => setChildren(row.cells[i], column.cell(item)));
    return row;
  }

  // With no button to focus, a keyboard could not otherwise scroll it.
  const tabindex = columns.some((column) => column.sortKey) ? null : 0;
  return { element: h("div", { class: "scrolls", tabindex }, table, showAll), update };
}

/** What has no value goes last, in either direction. */
function comparing(sortKey, sign) {
  return (first, second) => {
    const [a, b] = [sortKey(first), sortKey(second)];
    if (a == null || b == null) return (a == null) - (b == null);
    return sign * (typeof a === "string" ? a.localeCompare(b, "en", { numeric: true }) : a - b);
  };
}
