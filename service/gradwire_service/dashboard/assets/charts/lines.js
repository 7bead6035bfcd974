// The shapes that show one session's samples.
// A line is a list of `{ step, height, isValue }` in order of step. A height of null is a gap.
// `isValue` is false for a point that is no step's own value, such as a mean or a cut.

import { around, isSummary, overlapping } from "./samples.js";

// A stretch that takes more of the view than this is drawn level, and a shorter one as a point.
const WIDE_SHARE = 1 / 100;

/**
 * The `line` of the means, the `upper` and `lower` edges of a band that holds every value, each as
 * `pieces`, and the `marks`: samples with a value that is not finite. A band that has values too
 * low for the scale has a lower edge at minus infinity.
 */
export function shapesOf(samples, scale, range, isSmooth) {
  const near = around(samples, range);
  const heightOf = (value) =>
    value != null && scale.accepts(value) ? scale.toHeight(value) : null;
  const means = near.map(({ mean }) => heightOf(mean));
  const tops = near.map(({ greatest }) => heightOf(greatest));
  const bottoms = near.map(({ least }, i) =>
    tops[i] == null ? null : (heightOf(least) ?? -Infinity),
  );

  const isWide = ({ from, to }) => to - from > WIDE_SHARE * (range[1] - range[0]);
  const ends = ({ from, to }) => (from < to ? [from, to] : [from]);
  const middle = (sample) => (isWide(sample) ? ends(sample) : [(sample.from + sample.to) / 2]);
  const through = (heights, stepsOf) => {
    const line = near.flatMap((sample, i) => {
      const isValue = !isSummary(sample) && heights[i] === means[i];
      return stepsOf(sample).map((step) => ({ step, height: heights[i], isValue }));
    });
    return pieces(line, range);
  };
  const hasBand = isSmooth || near.some(({ least, greatest }) => least < greatest);
  return {
    line: through(isSmooth ? smoothed(means) : means, middle),
    upper: hasBand ? through(tops, ends) : [],
    lower: hasBand ? through(bottoms, ends) : [],
    marks: overlapping(near, range).filter(({ notFiniteCount }) => notFiniteCount > 0),
  };
}

/** A centred moving average, which does not lag. It keeps gaps. */
function smoothed(heights) {
  const reach = Math.ceil(heights.length / 60);
  return heights.map((height, i) => {
    if (height == null) return null;
    const near = heights.slice(Math.max(0, i - reach), i + reach + 1).filter((h) => h != null);
    // Divided first, since a sum of heights near 1e308 would overflow.
    return near.reduce((mean, other) => mean + other / near.length, 0);
  });
}

/** The unbroken pieces of a line from step `first` to `last`, cut where they pass either. */
function pieces(line, [first, last]) {
  const all = [[]];
  line.forEach((point, i) => {
    if (point.height == null) return all.push([]);
    const before = line[i - 1];
    for (const end of [first, last]) {
      if (before?.height == null || end <= before.step || point.step <= end) continue;
      const share = (end - before.step) / (point.step - before.step);
      const height = (1 - share) * before.height + share * point.height;
      all.at(-1).push({ step: end, height, isValue: false });
    }
    if (first <= point.step && point.step <= last) all.at(-1).push(point);
  });
  return all.filter((piece) => piece.length > 0);
}
