// Draws axes and lines in SVG, so that the style sheet colours them and any screen has them sharp.

import { setChildren, svg } from "../dom.js";
import * as format from "../format.js";
import { stepTicks } from "./scales.js";
import { series } from "./series.js";

// In CSS pixels.
const MARGIN = { top: 8, right: 16, bottom: 26 };
const DIGIT_WIDTH = 7;
const LABEL_GAP = 6;
const LEAST_TICK_SPACING = 64;

const NO_AXIS = { ticks: [] };

/** Fills `host` with a plot, which tells where steps are on the screen once it has been drawn. */
export function createPlot(host) {
  const [values, steps, drawing] = [svg("g"), svg("g"), svg("g")];
  const selection = svg("rect", { class: "selection", y: MARGIN.top });
  const cursor = svg("rect", { class: "cursor", y: MARGIN.top });
  host.append(svg("svg", { "aria-hidden": "true" }, values, steps, cursor, drawing, selection));
  let frame;

  /** Draws each session's `shapes` in a box of `size`, on an axis that fits them all. */
  function draw(shapes, scale, [first, last], size) {
    const heights = shapes
      .flatMap(({ line, upper, lower }) => [line, upper, lower].flat(2))
      .map(({ height }) => height)
      .filter((height) => height !== -Infinity);
    const extreme = (pick) => heights.reduce((a, b) => pick(a, b));
    const axis = heights.length ? scale.axis(extreme(Math.min), extreme(Math.max)) : NO_AXIS;
    const ticks = axis.ticks.map(({ level, value }) => ({ level, label: format.number(value, 9) }));
    frame = frameOf(size, ticks, first, last);
    setChildren(values, valueAxis(ticks, frame));
    setChildren(steps, stepAxis(frame));
    drawing.replaceChildren(...shapes.map((one, place) => series(one, place, axis, frame)));
  }

  function setBand(band, x, width) {
    const box = { x, width, height: frame.bottom - MARGIN.top };
    for (const [name, value] of Object.entries(box)) band.setAttribute(name, value);
  }

  return {
    draw,
    isDrawn: () => frame != null,
    /** The step at a pointer's `clientX`, held to those in view. */
    stepAt(clientX) {
      const { first, last, left, pixelsPerStep } = frame;
      const step = first + (clientX - host.getBoundingClientRect().left - left) / pixelsPerStep;
      return Math.min(Math.max(step, first), last);
    },
    showCursor(step) {
      if (!frame) return;
      const isInView = step != null && frame.first <= step && step <= frame.last;
      setBand(cursor, Math.floor(frame.x(step ?? 0)), isInView ? 1 : 0);
    },
    showSelection(range) {
      const [from, to] = (range ?? [0, 0]).map(frame.x);
      setBand(selection, from, to - from);
    },
  };
}

/** The box that the labels leave for the lines, and where steps and levels fall in it. */
function frameOf({ width, height }, ticks, first, last) {
  const digits = Math.max(4, ...ticks.map(({ label }) => label.length));
  const left = 2 * LABEL_GAP + DIGIT_WIDTH * digits;
  const stepLabelWidth = DIGIT_WIDTH * format.count(last).length;
  const right = Math.max(left + 1, width - Math.max(MARGIN.right, stepLabelWidth / 2));
  const bottom = Math.max(MARGIN.top, height - MARGIN.bottom);
  const pixelsPerStep = (right - left) / (last - first);
  return {
    first,
    last,
    left,
    right,
    top: MARGIN.top,
    bottom,
    pixelsPerStep,
    stepLabelWidth,
    x: (step) => left + (step - first) * pixelsPerStep,
    y: (level) => bottom - level * (bottom - MARGIN.top),
  };
}

function valueAxis(ticks, { left, right, y }) {
  const marks = ticks.flatMap(({ level, label }) => [
    svg("rect", { x: left, y: Math.floor(y(level)), width: right - left, height: 1 }),
    svg("text", { x: left - LABEL_GAP, y: y(level) }, label),
  ]);
  return svg("g", { class: "value-axis" }, ...marks);
}

function stepAxis({ first, last, left, right, bottom, stepLabelWidth, x }) {
  const spacing = Math.max(LEAST_TICK_SPACING, stepLabelWidth + 2 * LABEL_GAP);
  const labels = stepTicks(first, last, (right - left) / spacing).map((step) =>
    svg("text", { x: x(step), y: bottom + MARGIN.bottom / 2 }, format.count(step)),
  );
  return svg("g", { class: "step-axis" }, ...labels);
}
