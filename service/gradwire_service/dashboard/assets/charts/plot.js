// Draws axes and lines in SVG, so that the style sheet colours them and any screen has them sharp.

import { svg } from "../dom.js";
import * as format from "../format.js";
import { stretches } from "./lines.js";
import { stepTicks } from "./scales.js";

// In CSS pixels.
const MARGIN = { top: 8, right: 16, bottom: 26 };
const DIGIT_WIDTH = 7;
const LABEL_GAP = 6;
const LEAST_TICK_SPACING = 64;
const LEAST_DOT_SPACING = 10;

const NO_AXIS = { ticks: [] };

/** Fills `host` with a plot, which tells where steps are on the screen once it has been drawn. */
export function createPlot(host) {
  const drawing = svg("g");
  const selection = svg("rect", { class: "selection", y: MARGIN.top });
  const cursor = svg("rect", { class: "cursor", y: MARGIN.top });
  host.append(svg("svg", { "aria-hidden": "true" }, drawing, selection, cursor));
  let frame;

  /** Draws `lines` of [step, height] between two steps, on an axis that fits what is in view. */
  function draw(lines, scale, [first, last]) {
    const inView = lines.map((line) => stretches(line, first, last));
    const heights = inView.flat(2).map(({ height }) => height);
    const extreme = (pick) => heights.reduce((a, b) => pick(a, b));
    const axis = heights.length ? scale.axis(extreme(Math.min), extreme(Math.max)) : NO_AXIS;
    const ticks = axis.ticks.map(({ level, value }) => ({ level, label: format.number(value, 9) }));
    frame = frameOf(host, ticks, first, last);
    drawing.replaceChildren(
      valueAxis(ticks, frame),
      stepAxis(frame),
      ...inView.map((line, place) => series(line, place, axis, frame)),
    );
  }

  function setBand(band, x, width) {
    const box = { x, width, height: frame.bottom - MARGIN.top };
    for (const [name, value] of Object.entries(box)) band.setAttribute(name, value);
  }

  return {
    draw,
    /** The step at a pointer's `clientX`, held to those in view. */
    stepAt(clientX) {
      const { first, last, left, pixelsPerStep } = frame;
      const step = first + (clientX - host.getBoundingClientRect().left - left) / pixelsPerStep;
      return Math.min(Math.max(step, first), last);
    },
    stepsIn: (pixels) => pixels / frame.pixelsPerStep,
    showCursor(step) {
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
function frameOf(host, ticks, first, last) {
  const digits = Math.max(4, ...ticks.map(({ label }) => label.length));
  const left = 2 * LABEL_GAP + DIGIT_WIDTH * digits;
  const stepLabelWidth = DIGIT_WIDTH * format.count(last).length;
  const right = Math.max(left + 1, host.clientWidth - Math.max(MARGIN.right, stepLabelWidth / 2));
  const bottom = Math.max(MARGIN.top, host.clientHeight - MARGIN.bottom);
  const pixelsPerStep = (right - left) / (last - first);
  return {
    first,
    last,
    left,
    right,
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

/** One session's stretches. Points get dots if there is room, or if no line would show them. */
function series(line, place, axis, { left, right, x, y }) {
  const at = ({ step, height }) => `${x(step).toFixed(2)},${y(axis.levelOf(height)).toFixed(2)}`;
  const hasRoom = line.flat().length * LEAST_DOT_SPACING <= right - left;
  const dotted = line.filter((stretch) => hasRoom || stretch.length === 1).flat();
  const strokes = line.map((stretch) => `M${stretch.map(at).join("L")}`);
  // A stroke of no length shows only its round caps.
  const dots = dotted.filter(({ isCut }) => !isCut).map((point) => `M${at(point)}h0`);
  return svg(
    "g",
    { class: `series series-${place}` },
    svg("path", { d: strokes.join("") }),
    svg("path", { class: "dots", d: dots.join("") }),
  );
}
