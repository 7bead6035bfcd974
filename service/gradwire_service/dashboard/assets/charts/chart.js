// One quantity against the step, with a line for each session.

import { button, h, setText } from "../dom.js";
import { followPointers } from "./gestures.js";
import { followKeys } from "./keys.js";
import { shapesOf } from "./lines.js";
import { createPlot } from "./plot.js";
import { samplesNear } from "./readings.js";
import { createReadout } from "./readout.js";
import { isSummary, latest, overlapping } from "./samples.js";
import { linearScale, logScale } from "./scales.js";
import { watchBox } from "./watch.js";
import { omissions } from "./wording.js";

// How far from the cursor a sample may be and still be read, as a share of the steps in view.
const NEAR_SHARE = 0.025;

/**
 * `shared` is what all charts have in common. It gives `steps()`, `cursor()` and `isSmooth()`,
 * and hears of `onZoom(range)` and `onCursor(step)`.
 */
export function chart({ key, title, suitsLog, isNoisy }, ids, shared) {
  const preference = `gradwire.log.${key}`;
  let isLog = JSON.parse(localStorage.getItem(preference));
  let lines = []; // For each session, its samples: of the `whole` run, and the `finest` there are.
  let scale;
  let isOutdated = false;

  const readout = createReadout(ids);
  const toggle = button("log", toggleLog, { "aria-label": `${title}: log scale` });
  const host = h("div", {
    class: "plot",
    tabindex: 0,
    role: "application",
    "aria-label": `${title} by step. Arrows read values; plus and minus zoom.`,
    onfocus: () => readout.announce(true),
    onblur,
  });
  const placeholder = h("p", { class: "placeholder muted" });
  const [remark, note] = ["remark", "note"].map((name) => h("p", { class: `${name} muted` }));
  const element = h(
    "figure",
    { class: "card chart", "aria-label": title },
    h("figcaption", {}, h("div", {}, h("h2", {}, title), readout.where), toggle),
    remark,
    readout.element,
    host,
    placeholder,
    note,
  );

  const plot = createPlot(host);
  const box = watchBox(host, { onResize: draw, onApproach: () => isOutdated && draw() });
  const finest = () => lines.map((line) => line.finest);
  followPointers(host, plot, shared);
  followKeys(host, () => finest().flat(), shared);

  function onblur() {
    readout.announce(false);
    shared.onCursor(null);
  }

  function toggleLog() {
    isLog = scale !== logScale;
    localStorage.setItem(preference, isLog);
    chooseScale();
    draw();
  }

  function chooseScale() {
    const fits = ({ least }) => least == null || logScale.accepts(least);
    const isLogBest = suitsLog && lines.every(({ whole }) => whole.every(fits));
    scale = (isLog ?? isLogBest) ? logScale : linearScale;
    toggle.ariaPressed = String(scale === logScale);
  }

  /** Shows the recorded values at the cursor, or the latest ones. Never smoothed ones. */
  function read() {
    if (host.hidden) return;
    const [cursor, [first, last]] = [shared.cursor(), shared.steps()];
    const found =
      cursor == null
        ? lines.map(({ whole }) => latest(whole))
        : samplesNear(finest(), cursor, NEAR_SHARE * (last - first));
    plot.showCursor(cursor);
    readout.show(found, cursor);
  }

  /** A plot that is far off the screen waits, since a run may have a hundred metrics. */
  function draw() {
    if (host.hidden) return;
    const range = shared.steps();
    isOutdated = !box.isNear || !box.size;
    if (!isOutdated) {
      const isSmooth = isNoisy && shared.isSmooth();
      const shapes = finest().map((samples) => shapesOf(samples, scale, range, isSmooth));
      plot.draw(shapes, scale, range, box.size);
    }
    setText(note, omissions(overlapping(finest().flat(), range), scale));
    read();
  }

  function update(quantity, freshLines) {
    lines = freshLines;
    const isEmpty = lines.every(({ whole }) => whole.length === 0);
    for (const part of [host, readout.where, readout.element, toggle, note]) part.hidden = isEmpty;
    placeholder.hidden = !isEmpty;
    element.dataset.size = quantity.size ?? "plain";
    setText(placeholder, isEmpty ? quantity.absent : "");
    setText(remark, quantity.remark);
    readout.expectSummaries(lines.map(({ whole }) => whole.some(isSummary)));
    chooseScale();
    draw();
  }

  return { element, update, draw, read, dispose: box.stop };
}
