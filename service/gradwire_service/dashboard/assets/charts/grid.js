// The charts of one or several sessions, which share a cursor and a zoom.

import { button, h } from "../dom.js";
import { chart } from "./chart.js";

const NO_STEPS = "No updates yet.";

// `absent` stands in for a chart with no values. Without it, such a chart is not shown.
const QUANTITIES = [
  { key: "loss", title: "Loss", suitsLog: true, isNoisy: true, absent: "Send loss with a step." },
  { key: "metric", title: "Metric", absent: "Report a validation metric to /metric." },
  { key: "lr", title: "Learning rate", absent: NO_STEPS },
  { key: "grad_norm", title: "Gradient norm", suitsLog: true, isNoisy: true, absent: NO_STEPS },
  { key: "update_norm", title: "Update norm", suitsLog: true, isNoisy: true, absent: NO_STEPS },
  { key: "staleness", title: "Staleness", isNoisy: true },
];

export function chartGrid(ids, signal) {
  let histories = [];
  let extent = [0, 1];
  let zoom = null;
  let cursor = null;

  const smooth = h("input", { type: "checkbox", onchange: rescale });
  const reset = button("Reset zoom", () => onZoom(null), { hidden: true });
  const hint = h("span", { class: "muted" }, "Drag across a chart to zoom");
  const shared = {
    steps: () => zoom ?? extent,
    cursor: () => cursor,
    isSmooth: () => smooth.checked,
    onZoom,
    onCursor,
  };
  const charts = QUANTITIES.map((quantity) => chart(quantity, ids, shared, signal));
  const element = h(
    "section",
    { "aria-label": "Charts" },
    h("div", { class: "chart-tools" }, hint, reset, h("label", {}, smooth, "Smooth")),
    h(
      "div",
      { class: "charts" },
      charts.map((one) => one.element),
    ),
  );

  /** Shows whole steps around `range`, moved back within the runs if it goes past an end. */
  function onZoom(range) {
    const [from, to] = range ?? extent;
    const end = extent[1];
    const shift = Math.max(-from, 0) - Math.max(to - end, 0);
    const first = Math.max(Math.floor(from + shift), 0);
    const last = Math.min(Math.ceil(to + shift), end);
    zoom = first < last && last - first < end ? [first, last] : null;
    reset.hidden = !zoom;
    hint.hidden = Boolean(zoom);
    for (const one of charts) one.draw();
  }

  function onCursor(step) {
    cursor = step;
    for (const one of charts) one.read();
  }

  function rescale() {
    for (const one of charts) one.rescale();
  }

  function update(fresh) {
    if (fresh.every((points, i) => points === histories[i])) return;
    histories = fresh;
    extent = [0, Math.max(1, ...histories.map((points) => points.at(-1)?.step ?? 0))];
    for (const one of charts) one.update(histories);
  }

  return { element, update };
}
