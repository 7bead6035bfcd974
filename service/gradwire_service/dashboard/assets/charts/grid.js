// The charts of one or several sessions, which share a cursor and a zoom.

import { button, h, setText } from "../dom.js";
import { chart } from "./chart.js";
import { quantitiesOf } from "./quantities.js";
import { chartedRun } from "./run.js";

const HINT = matchMedia("(pointer: coarse)").matches
  ? "Drag sideways or pinch to zoom"
  : "Drag across a chart to zoom";

const SHORTFALLS = {
  failed: "These steps could not be read more closely. Trying again…",
  folded: "Old steps are kept only as stretches.",
};

/** `update` takes a history and a description for each id. A missing session's is null. */
export function chartGrid(ids, signal) {
  const runs = ids.map((id) => chartedRun(id, refresh, signal));
  const charts = new Map(); // By the quantity's key.
  let quantities = [];
  let zoom = null;
  let cursor = null;

  const end = () => Math.max(1, ...runs.map((run) => run.end()));
  const smooth = h("input", { type: "checkbox", onchange: redraw });
  const reset = button("Reset zoom", () => onZoom(null), { hidden: true });
  const hint = h("span", { class: "hint muted" }, HINT);
  const tools = h("div", { class: "chart-tools" }, hint, reset, h("label", {}, smooth, "Smooth"));
  const grid = h("div", { class: "charts" });
  const shared = {
    steps: () => zoom ?? [0, end()],
    cursor: () => cursor,
    isSmooth: () => smooth.checked,
    onZoom,
    onCursor,
  };
  signal.addEventListener("abort", () => charts.forEach((one) => one.dispose()));

  function setZoom(range) {
    zoom = range && wholeSteps(range, end());
    for (const run of runs) run.setZoom(zoom);
  }

  function onZoom(range) {
    setZoom(range);
    refresh();
  }

  function onCursor(step) {
    if (step === cursor) return;
    cursor = step;
    charts.forEach((one) => one.read());
  }

  function redraw() {
    charts.forEach((one) => one.draw());
  }

  function refresh() {
    const shortfall = runs.map((run) => run.shortfall()).find(Boolean);
    setText(hint, zoom ? (SHORTFALLS[shortfall] ?? "") : HINT);
    reset.hidden = !zoom;
    tools.classList.toggle("zoomed", Boolean(zoom));
    for (const quantity of quantities) {
      const lines = runs.map((run) => run.samplesOf(quantity.key));
      charts.get(quantity.key).update(quantity, lines);
    }
  }

  /** Adds, moves and removes charts. One that stays in its place keeps its focus and gesture. */
  function arrange() {
    const wanted = new Set(quantities.map(({ key }) => key));
    for (const [key, one] of charts) {
      if (wanted.has(key)) continue;
      one.dispose();
      one.element.remove();
      charts.delete(key);
    }
    quantities.forEach((quantity, place) => {
      if (!charts.has(quantity.key)) charts.set(quantity.key, chart(quantity, ids, shared));
      const { element } = charts.get(quantity.key);
      if (grid.children[place] !== element) grid.insertBefore(element, grid.children[place]);
    });
  }

  function update(histories, sessions) {
    const hasNewPoints = runs.map((run, i) => run.setPoints(histories[i])).includes(true);
    const described = runs.map((run, i) => ({ session: sessions[i], keys: run.keys() }));
    const fresh = quantitiesOf(described.filter(({ session }) => session));
    if (!hasNewPoints && JSON.stringify(fresh) === JSON.stringify(quantities)) return;
    quantities = fresh;
    if (zoom && zoom[1] > end()) setZoom(zoom); // A run went back to a checkpoint, or is gone.
    arrange();
    refresh();
  }

  return { element: h("section", { "aria-label": "Charts" }, tools, grid), update };
}

/** The whole steps around a range, moved back within 0 to `end`. Null if that is all of them. */
function wholeSteps([from, to], end) {
  const shift = Math.max(-from, 0) - Math.max(to - end, 0);
  const first = Math.max(Math.floor(from + shift), 0);
  const last = Math.min(Math.ceil(to + shift), end);
  return first < last && last - first < end ? [first, last] : null;
}
