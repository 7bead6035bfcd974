// One quantity against the step, with a line for each session.

import { isUpdate } from "../history.js";
import { button, h, setText } from "../dom.js";
import * as format from "../format.js";
import { followPointers } from "./gestures.js";
import { smoothed } from "./lines.js";
import { createPlot } from "./plot.js";
import { closest, pointsNear } from "./readings.js";
import { linearScale, logScale } from "./scales.js";

export const swatch = (place) => h("span", { class: `swatch series-${place}` });

const MOVES = { ArrowLeft: -1, ArrowRight: 1, PageDown: -25, PageUp: 25, Home: -1e9, End: 1e9 };
const ZOOMS = { "+": 0.5, "=": 0.5, "-": 2 };
const NEAR_PIXELS = 8;

/**
 * `shared` is what all charts have in common. It gives `steps()`, `cursor()` and `isSmooth()`,
 * and hears of `onZoom(range)` and `onCursor(step)`.
 */
export function chart(quantity, ids, shared, signal) {
  const preference = `gradwire.log.${quantity.key}`;
  let isLog = JSON.parse(localStorage.getItem(preference));
  let lines = ids.map(() => []); // Each a list of [step, value].
  let drawn = []; // The same lines as heights on the scale, smoothed if that is on.
  let lacking = 0;
  let endsLacking = []; // For each line, whether its run's last update had no finite loss.
  let scale;

  const values = ids.map(() => h("span", { class: "value" }));
  const where = h("span", { class: "where muted" });
  const readings = ids.map((id, i) =>
    h("span", { title: id }, swatch(i), h("span", { class: "unseen" }, `${id} `), values[i]),
  );
  const readout = h("p", { class: "readout" }, readings);
  const toggle = button("log", toggleLog, { "aria-label": `${quantity.title}: log scale` });
  const host = h("div", {
    class: "plot",
    hidden: true,
    tabindex: 0,
    role: "application",
    "aria-label": `${quantity.title} by step. Arrows read values; plus and minus zoom.`,
    onkeydown,
    onfocus: () => (where.ariaLive = readout.ariaLive = "polite"),
    onblur,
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

  const plot = createPlot(host);
  followPointers(host, plot, shared);
  const resizes = new ResizeObserver(draw);
  resizes.observe(host);
  signal.addEventListener("abort", () => resizes.disconnect());

  function toggleLog() {
    isLog = scale !== logScale;
    localStorage.setItem(preference, isLog);
    rescale();
  }

  function onkeydown(event) {
    if (event.key === "Escape") return shared.onCursor(null);
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    if (event.key in ZOOMS) return zoomBy(ZOOMS[event.key]);
    if (!(event.key in MOVES)) return;
    event.preventDefault();
    const [first, last] = shared.steps();
    const points = [...new Map(lines.flat())]
      .filter(([step]) => first <= step && step <= last)
      .sort(([a], [b]) => a - b);
    const from = points.indexOf(closest(points, shared.cursor() ?? last));
    const to = Math.min(Math.max(from + MOVES[event.key], 0), points.length - 1);
    shared.onCursor(points[to]?.[0]);
  }

  function zoomBy(factor) {
    const centre = shared.cursor() ?? shared.steps()[1];
    shared.onZoom(shared.steps().map((end) => centre + (end - centre) * factor));
    shared.onCursor(null);
  }

  function onblur() {
    where.ariaLive = readout.ariaLive = null;
    shared.onCursor(null);
  }

  /** Shows the recorded values at the cursor, or the latest ones. Never smoothed ones. */
  function read() {
    if (host.hidden) return;
    const step = shared.cursor();
    plot.showCursor(step);
    const found =
      step == null
        ? lines.map((line) => line.at(-1))
        : pointsNear(lines, step, plot.stepsIn(NEAR_PIXELS));
    found.forEach((point, i) =>
      setText(values[i], step == null && endsLacking[i] ? "not finite" : format.number(point?.[1])),
    );
    const steps = [...new Set(found.filter(Boolean).map(([at]) => at))];
    const vague = step == null ? "latest" : `near step ${format.count(Math.round(step))}`;
    setText(where, steps.length === 1 ? `at step ${format.count(steps[0])}` : vague);
  }

  function draw() {
    if (host.hidden) return;
    plot.draw(drawn, scale, shared.steps());
    read();
  }

  /** Works out the heights again, after a change of values, scale or smoothing. */
  function rescale() {
    const all = lines.flat().map(([, value]) => value);
    host.hidden = where.hidden = readout.hidden = toggle.hidden = all.length === 0;
    placeholder.hidden = all.length > 0;
    element.hidden = all.length === 0 && !quantity.absent;
    const suitsLog = quantity.suitsLog && all.every(logScale.accepts);
    scale = (isLog ?? suitsLog) ? logScale : linearScale;
    toggle.ariaPressed = String(scale === logScale);
    const refused = all.filter((value) => !scale.accepts(value)).length;
    setText(note, all.length ? omissions(lacking, refused) : "");

    const heightOf = (value) => (scale.accepts(value) ? scale.toHeight(value) : null);
    drawn = lines.map((line) => line.map(([step, value]) => [step, heightOf(value)]));
    if (quantity.isNoisy && shared.isSmooth()) drawn = drawn.map(smoothed);
    draw();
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
    rescale();
  }

  return { element, update, rescale, draw, read };
}

function omissions(lacking, refused) {
  const causes = [
    lacking && `${format.plural(lacking, "update")} with no finite loss`,
    refused && `${format.plural(refused, "value")} not above zero`,
  ].filter(Boolean);
  return causes.length ? `Left out: ${causes.join(", ")}` : "";
}
