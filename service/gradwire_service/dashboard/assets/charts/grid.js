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

  const smooth = h("input", { type: "checkbox", onchange: draw });
  const reset = button("Reset zoom", () => onZoom(null), { hidden: true });
  const hint = h("span", { class: "hint muted" }, "Drag across a chart to zoom");
  const shared = { steps: () => zoom ?? extent, isSmooth: () => smooth.checked, onZoom };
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

  function onZoom(range) {
    const [from, to] = range ?? extent;
    const [first, last] = [Math.max(Math.floor(from), 0), Math.min(Math.ceil(to), extent[1])];
    zoom = first < last && last - first < extent[1] ? [first, last] : null;
    reset.hidden = !zoom;
    hint.hidden = Boolean(zoom);
    draw();
  }

  function draw() {
    for (const one of charts) one.draw();
  }

  function update(fresh) {
    if (fresh.every((points, i) => points === histories[i])) return;
    histories = fresh;
    extent = [0, Math.max(1, ...histories.map((points) => points.at(-1)?.step ?? 0))];
    for (const one of charts) one.update(histories);
  }

  return { element, update };
}
