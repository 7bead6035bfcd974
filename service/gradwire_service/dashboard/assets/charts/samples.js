// A history taken apart by quantity. A sample is one value, or the summary of a stretch of steps:
//
//   first, last            the steps that it tells of
//   from, to               those of them at which it is shown
//   count, notFiniteCount  how many values it stands for, and how many of them are not finite
//   mean, least, greatest  of the finite ones, or null
//   exact                  one of its values as `{ step, value, notFinite }`, if any is known
//
// A step at which a quantity was not sent has no sample.

import { sentAt } from "../history.js";

export const isSummary = (sample) => sample.count > 1 || !sample.exact;

/** A map from the key of each quantity that was sent to its samples, in order of step. */
export function samplesByKey(points) {
  const byKey = new Map();
  for (const [key, sample] of points.flatMap(samplesAt)) {
    if (!byKey.has(key)) byKey.set(key, []);
    byKey.get(key).push(sample);
  }
  return byKey;
}

function samplesAt(point) {
  const sent = sentAt(point);
  if (!point.stretch) return sent.map(([key, exact]) => [key, single(exact)]);
  const known = new Map(sent);
  return Object.entries(point.stretch.values).map(([key, totals]) => {
    const sample = summary(point.stretch, totals, known.get(key));
    return [key, isSummary(sample) ? sample : single(sample.exact)];
  });
}

function single(exact) {
  const { step, value, notFinite } = exact;
  const totals = { mean: value, min: value, max: value };
  const counts = notFinite ? { count: 0, not_finite: 1 } : { count: 1, not_finite: 0 };
  return summary({ first: step, last: step }, { ...totals, ...counts }, exact);
}

function summary({ first, last }, { count, not_finite, mean, min, max }, exact) {
  return {
    first,
    last,
    from: first,
    to: last,
    count: count + not_finite,
    notFiniteCount: not_finite,
    mean,
    least: min,
    greatest: max,
    exact,
  };
}

/** The latest value alone if it is known, or else the stretch that holds it. */
export function latest(samples) {
  const sample = samples.at(-1);
  return sample?.exact ? single(sample.exact) : sample;
}

/** The `coarse` samples, with the `fine` ones in their place from step `first` to `last`. */
export function spliced(coarse, fine, [first, last]) {
  // A stretch that the service cannot open may reach past either end.
  const before = Math.min(first, fine[0]?.first ?? first) - 1;
  const after = Math.max(last, fine.at(-1)?.last ?? last) + 1;
  const endingBefore = (sample) => ({ ...sample, to: Math.min(sample.to, before) });
  const startingAfter = (sample) => ({ ...sample, from: Math.max(sample.from, after) });
  return [
    ...coarse.filter(({ from }) => from <= before).map(endingBefore),
    ...fine,
    ...coarse.filter(({ to }) => to >= after).map(startingAfter),
  ];
}

export const overlapping = (samples, [first, last]) =>
  samples.filter(({ from, to }) => from <= last && first <= to);

/** As `overlapping`, with one more on each side, so that a line runs on to the plot's edges. */
export function around(samples, [first, last]) {
  const start = samples.findLastIndex(({ to }) => to < first);
  const end = samples.findIndex(({ from }) => from > last);
  return samples.slice(Math.max(start, 0), end < 0 ? undefined : end + 1);
}
