// One quantity against the step, with a line for each session.

import { isUpdate } from "../api.js";
import { button, h, setText } from "../dom.js";
import * as format from "../format.js";
import { createPlot } from "./plot.js";
import { linearScale, logScale, smoothed } from "./scales.js";

export const swatch = (place) => h("span", { class: `swatch series-${place}` });

const MOVES = { ArrowLeft: -1, ArrowRight: 1, PageDown: -25, PageUp: 25, Home: -1e9, End: 1e9 };
const ZOOMS = { "+": 0.5, "=": 0.5, "-": 2 };

/** `shared` is what all charts have in common: `steps()`, `isSmooth()` and `onZoom(range)`. */
export function chart(quantity, ids, shared, signal) {
  const preference = `gradwire.log.${quantity.key}`;
  let isLog = JSON.parse(localStorage.getItem(preference));
  let lines = ids.map(() => []); // Each a list of [step, value].
  let lacking = 0;
  let endsLacking = []; // For each line, whether its run's last update had no finite loss.
  let plot, scale, cursor;

  const swatches = ids.map((_, place) => swatch(place));
  const values = ids.map(() => h("span", { class: "value" }));
  const where = h("span", { class: "where muted" });
  const readings = ids.map((id, i) =>
    h("span", { title: id }, swatches[i], h("span", { class: "unseen" }, `${id} `), values[i]),
  );
  const readout = h("p", { class: "readout" }, readings);
  const toggle = button("log", toggleLog, { "aria-label": `${quantity.title}: log scale` });
  const host = h("div", {
    class: "plot",
    tabindex: 0,
    role: "application",
    "aria-label": `${quantity.title} by step. Arrows read values; plus and minus zoom.`,
    onkeydown,
    onfocus: () => (where.ariaLive = readout.ariaLive = "polite"),
    onblur,
    ondblclick: () => shared.onZoom(null),
  });
  const placeholder = h("p", { class: "placeholder muted" }, quantity.absent);
  const note = h("p", { class: "note muted" });
  const element = h(
    "figure",
    { class: `card chart ${quantity.key}`, "aria-label": quantity.title },
    h("figcaption", {}, h("h2", {}, quantity.title), where, toggle),
    readout,
    host,
    placeholder,
    note,
  );

  function toggleLog() {
    isLog = scale !== logScale;
    localStorage.setItem(preference, isLog);
    draw();
  }

  function onkeydown(event) {
    if (event.key === "Escape") return moveCursor(null);
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    if (event.key in ZOOMS) return zoomBy(ZOOMS[event.key]);
    if (!(event.key in MOVES)) return;
    event.preventDefault();
    const [first, last] = shared.steps();
    const steps = plot.data[0].filter((step) => first <= step && step <= last);
    const from = steps.indexOf(nearest(steps, cursor ?? last, (step) => step));
    moveCursor(steps[Math.min(Math.max(from + MOVES[event.key], 0), steps.length - 1)]);
  }

  function zoomBy(factor) {
    const centre = cursor ?? shared.steps()[1];
    shared.onZoom(shared.steps().map((end) => centre + (end - centre) * factor));
    moveCursor(null);
  }

  function onblur() {
    where.ariaLive = readout.ariaLive = null;
    moveCursor(null);
  }

  function moveCursor(step) {
    const left = step == null ? -10 : plot.valToPos(step, "x");
    plot?.setCursor({ left, top: step == null ? -10 : 0 }, true, true);
  }

  /** Shows the recorded values nearest to `step`, or the latest ones. Never smoothed ones. */
  function read(step) {
    cursor = step;
    const found = lines.map((line) =>
      step == null ? line.at(-1) : nearest(line, step, ([at]) => at),
    );
    found.forEach((point, i) =>
      setText(values[i], step == null && endsLacking[i] ? "not finite" : format.number(point?.[1])),
    );
    const steps = [...new Set(found.filter(Boolean).map(([at]) => at))];
    const vague = step == null ? "latest" : `near step ${format.count(Math.round(step))}`;
    setText(where, steps.length === 1 ? `at step ${format.count(steps[0])}` : vague);
  }

  function draw() {
    const all = lines.flat().map(([, value]) => value);
    host.hidden = where.hidden = readout.hidden = toggle.hidden = all.length === 0;
    placeholder.hidden = all.length > 0;
    element.hidden = all.length === 0 && !quantity.absent;
    const suitsLog = quantity.suitsLog && all.every(logScale.accepts);
    scale = (isLog ?? suitsLog) ? logScale : linearScale(all);
    toggle.ariaPressed = String(scale === logScale);
    const refused = all.filter((value) => !scale.accepts(value)).length;
    setText(note, all.length ? omissions(lacking, refused) : "");
    if (all.length === 0) return;

    plot ??= createPlot(host, swatches, { ...shared, scale: () => scale, onCursor: read }, signal);
    const tables = lines.map((line) => {
      const heights = line.map(([, v]) => (scale.accepts(v) ? scale.toHeight(v) : null));
      const isSmooth = quantity.isNoisy && shared.isSmooth();
      return [line.map(([step]) => step), isSmooth ? smoothed(heights) : heights];
    });
    plot.setData(uPlot.join(tables));
    read(cursor);
  }

  /** Takes a history for each session. Of several values at one step, the last stands. */
  function update(histories) {
    const { key } = quantity;
    lines = histories.map((points) => [
      ...new Map(points.filter((p) => p[key] != null).map((p) => [p.step, p[key]])),
    ]);
    // A loss of NaN or infinity is recorded as none, and a diverged run must not look healthy.
    if (key === "loss") {
      const lacks = (point) => point != null && isUpdate(point) && point.loss == null;
      lacking = histories.flat().filter(lacks).length;
      endsLacking = histories.map((all, i) => lines[i].length > 0 && lacks(all.findLast(isUpdate)));
    }
    draw();
  }

  return { element, update, draw };
}

function nearest(items, step, stepOf) {
  const distance = (item) => Math.abs(stepOf(item) - step);
  return items.reduce((best, item) => (distance(item) < distance(best) ? item : best), items[0]);
}

function omissions(lacking, refused) {
  const causes = [
    lacking && `${format.plural(lacking, "update")} with no finite loss`,
    refused && `${format.plural(refused, "value")} not above zero`,
  ].filter(Boolean);
  return causes.length ? `Left out: ${causes.join(", ")}` : "";
}
