// The uPlot instance behind a chart: its look, and what the pointer does.

import * as format from "../format.js";
import { padded } from "./scales.js";

const WHOLE_STEPS = [...Array(16).keys()].flatMap((power) => [1, 2, 5].map((n) => n * 10 ** power));

/**
 * Draws in `host`, and follows its size and its colours. `swatches` have the lines' colours.
 * `view` gives the current `scale()` and `steps()`, and hears of `onCursor` and `onZoom`.
 */
export function createPlot(host, swatches, view, signal) {
  const colorOf = (element) => () => getComputedStyle(element).color;
  const axis = {
    font: `11px ${getComputedStyle(host).fontFamily}`,
    stroke: colorOf(host),
    ticks: { show: false },
    grid: { width: 1, stroke: () => getComputedStyle(host).borderTopColor },
  };
  const stepAxis = {
    ...axis,
    size: 26,
    space: 64,
    incrs: WHOLE_STEPS,
    grid: { show: false },
    values: (_, steps) => steps.map(format.count),
  };
  const valueAxis = {
    ...axis,
    size: (_, labels) => 14 + 6.5 * Math.max(4, ...(labels ?? []).map((label) => label.length)),
    splits: (_, __, low, high) => view.scale().ticks(low, high),
    values: (_, heights) => heights.map((h) => format.number(view.scale().toValue(h), 9)),
  };
  const line = (swatch) => ({
    stroke: colorOf(swatch),
    width: 1.6,
    points: { size: 5, fill: colorOf(swatch) },
  });

  function setSelect(plot) {
    const { left, width } = plot.select;
    if (width === 0) return;
    plot.setSelect({ width: 0, height: 0 }, false);
    view.onZoom([plot.posToVal(left, "x"), plot.posToVal(left + width, "x")]);
  }

  function setCursor(plot) {
    view.onCursor(plot.cursor.left >= 0 ? plot.posToVal(plot.cursor.left, "x") : null);
  }

  const options = {
    width: host.clientWidth,
    height: host.clientHeight,
    padding: [8, 16, 0, 0],
    legend: { show: false },
    cursor: {
      y: false,
      points: { show: false },
      drag: { setScale: false, dist: 6 },
      sync: { key: "steps" },
    },
    scales: {
      x: { time: false, range: view.steps },
      y: { range: (_, ...ends) => padded(...ends) },
    },
    axes: [stepAxis, valueAxis],
    series: [{}, ...swatches.map(line)],
    hooks: { setSelect: [setSelect], setCursor: [setCursor] },
  };
  const plot = new uPlot(options, [[], ...swatches.map(() => [])], host);

  const resizes = new ResizeObserver(() => {
    if (host.clientWidth) plot.setSize({ width: host.clientWidth, height: host.clientHeight });
  });
  resizes.observe(host);
  const dark = matchMedia("(prefers-color-scheme: dark)");
  dark.addEventListener("change", () => plot.redraw(false), { signal });
  signal.addEventListener("abort", () => {
    resizes.disconnect();
    plot.destroy();
  });
  return plot;
}
