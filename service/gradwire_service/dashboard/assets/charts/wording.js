// Samples in words, which never pass a summary off as one step's value.

import * as format from "../format.js";
import { isSummary } from "./samples.js";

export const stepsText = ({ first, last }) =>
  first === last ? format.atStep(first) : `steps ${format.count(first)}–${format.count(last)}`;

export function sampleText(sample) {
  if (!sample) return format.ABSENT;
  if (!isSummary(sample)) return format.reading(sample.exact);
  const { mean, least, greatest, notFiniteCount, exact } = sample;
  const [middle, low, high] = [mean, least, greatest].map((value) => format.number(value));
  const example = exact?.notFinite ? ` (${exact.notFinite} ${format.atStep(exact.step)})` : "";
  const parts = [
    mean != null && `mean ${middle}, least ${low}, greatest ${high}`,
    notFiniteCount > 0 && `${format.count(notFiniteCount)} not finite${example}`,
  ];
  return parts.filter(Boolean).join(", ");
}

/** What a plot of these samples on this scale has marked or left out. */
export function omissions(samples, scale) {
  return [notFiniteNote(samples), refusedNote(samples, scale)].filter(Boolean).join(" ");
}

function notFiniteNote(samples) {
  const marked = samples.filter(({ notFiniteCount }) => notFiniteCount > 0);
  if (marked.length === 0) return "";
  const total = marked.reduce((sum, { notFiniteCount }) => sum + notFiniteCount, 0);
  const earliest = marked.reduce((a, b) => (b.first < a.first ? b : a));
  const place = `${earliest.first < earliest.last ? "within " : ""}${stepsText(earliest)}`;
  const which = total > 1 ? `the first ${place}` : place;
  return `Shaded: ${format.plural(total, "value")} not finite, ${which}.`;
}

function refusedNote(samples, scale) {
  const refused = samples.filter(({ least }) => least != null && !scale.accepts(least));
  if (refused.length === 0) return "";
  const bound = refused.some(isSummary) ? "at least " : "";
  return `Left out: ${bound}${format.plural(refused.length, "value")} not above zero.`;
}
