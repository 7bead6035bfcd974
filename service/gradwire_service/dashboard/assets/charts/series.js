// Draws one session's shapes within a plot's frame.

import { svg } from "../dom.js";

// In CSS pixels.
const LEAST_DOT_SPACING = 10;
const LEAST_MARK_WIDTH = 2;
const FLAG_HEIGHT = 3;

/** `place` is the session's place among those charted, and `axis` gives the heights' levels. */
export function series({ line, upper, lower, marks }, place, axis, frame) {
  const y = (height) => frame.y(Math.max(axis.levelOf(height), 0));
  const at = ({ step, height }) => `${frame.x(step).toFixed(2)},${y(height).toFixed(2)}`;
  const through = (piece) => `M${piece.map(at).join("L")}`;
  // A stroke of no length shows only its round caps.
  const dot = (point) => `M${at(point)}h0`;
  const band = upper.map((edge, i) => `${through([...edge, ...lower[i].toReversed()])}z`);
  const spans = spansOf(marks, frame);
  const boxes = (top, height) => spans.map(([a, b]) => `M${a},${top}H${b}v${height}H${a}z`);
  const path = (name, parts) => svg("path", { class: name, d: parts.join("") });
  return svg(
    "g",
    { class: `series series-${place}` },
    path("not-finite", boxes(frame.top, frame.bottom - frame.top)),
    path("flags", boxes(frame.top + (place - 1) * FLAG_HEIGHT, FLAG_HEIGHT)),
    path("band", band),
    path("line", line.map(through)),
    path("dots", dotted(line, frame).map(dot)),
  );
}

const isLone = (piece) => piece[0].step === piece.at(-1).step;

/** Values get dots if there is room, or if no line would show them. */
function dotted(line, { pixelsPerStep }) {
  const points = line.flat();
  const width = (points.at(-1)?.step - points[0]?.step) * pixelsPerStep;
  const hasRoom = (points.length - 1) * LEAST_DOT_SPACING <= width;
  return line.flatMap((piece) => piece.filter((p) => (hasRoom && p.isValue) || isLone(piece)));
}

/** The left and right of each run of marks, which take half a step on either side. */
function spansOf(marks, { x, left, right, pixelsPerStep }) {
  const reach = Math.max(pixelsPerStep, LEAST_MARK_WIDTH) / 2;
  const spans = [];
  for (const { from, to } of marks) {
    const start = Math.max(x(from) - reach, left - LEAST_MARK_WIDTH);
    const end = Math.min(x(to) + reach, right + LEAST_MARK_WIDTH);
    if (start <= spans.at(-1)?.[1] + 0.01) spans.at(-1)[1] = end;
    else spans.push([start, end]);
  }
  return spans;
}
