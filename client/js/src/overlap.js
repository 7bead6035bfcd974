// Finds parameters that share memory, as the rows of `Array(3).fill([0, 0])` do.

/** @import { Leaf } from "./trees.js" */

import { Invalid } from "./errors.js";
import { isList } from "./kinds.js";

/** @typedef {{name: string, start: number, end: number}} Span */

/**
 * A value that is in two places would get both their deltas, and leave the session's unnoticed.
 * @param {Map<string, Leaf>} leaves
 */
export function requireSeparate(leaves) {
  /** @type {Map<object, Span[]>} */
  const spansByMemory = new Map();
  /** @type {(memory: object, span: Span) => void} */
  const claim = (memory, span) => {
    if (!spansByMemory.has(memory)) spansByMemory.set(memory, []);
    if (span.end > span.start) spansByMemory.get(memory)?.push(span);
  };
  /** @type {(name: string, part: any) => void} */
  const visit = (name, part) => {
    if (ArrayBuffer.isView(part)) {
      claim(part.buffer, { name, start: part.byteOffset, end: part.byteOffset + part.byteLength });
    } else if (isList(part[0])) {
      for (const row of part) visit(name, row);
    } else {
      claim(part, { name, start: 0, end: part.length });
    }
  };
  /** @type {Map<string, number>} A number for each key, so that a scalar has a span too. */
  const placeOfKey = new Map();
  for (const [name, { value, holder, key = "" }] of leaves) {
    if (typeof value === "number") {
      const start = placeOfKey.get(key) ?? placeOfKey.size;
      placeOfKey.set(key, start);
      claim(holder, { name, start, end: start + 1 });
    } else {
      visit(name, value);
    }
  }
  for (const spans of spansByMemory.values()) refuseOverlap(spans);
}

/** @param {Span[]} spans */
function refuseOverlap(spans) {
  spans.sort((a, b) => a.start - b.start);
  const place = spans.findIndex(({ start }, i) => i > 0 && start < spans[i - 1].end);
  if (place < 0) return;
  const [first, second] = [spans[place - 1].name, spans[place].name];
  const both = first === second ? `The rows of "${first}"` : `"${first}" and "${second}"`;
  throw new Invalid(
    `${both} share memory, so they cannot be updated separately. ` +
      "Make each anew: Array.from({ length }, () => [0, 0]), not fill([0, 0]).",
  );
}
