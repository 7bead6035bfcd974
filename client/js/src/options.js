// The caller's settings and options, as the service must be sent them.

/** @import { StepOptions } from "../types/index.js" */

import { Invalid } from "./errors.js";
import { isList, isObject, kindOf } from "./kinds.js";

/**
 * JSON.stringify alone writes a typed array as an object, NaN and Infinity as null, which resets a
 * setting, and a Map or a function as nothing.
 * @param {unknown} document
 */
export function toJson(document) {
  return JSON.stringify(document, (key, value) => {
    if (isList(value)) return Array.from(value);
    if (typeof value === "bigint") return Number(value);
    if (typeof value === "number") return Number.isFinite(value) ? value : String(value);
    if (value instanceof Object && !isObject(value)) {
      throw new Invalid(`"${key}" cannot be ${kindOf(value)}. Use plain objects and arrays.`);
    }
    return value;
  });
}

/**
 * @param {unknown} options
 * @param {string} example
 */
export function requireOptions(options, example) {
  if (!isObject(options)) {
    throw new Invalid(`The options must be an object, as in ${example}, not ${kindOf(options)}.`);
  }
}

/**
 * A misspelt option would otherwise be ignored.
 * @param {object} others The options that are left once the known ones are taken out.
 * @param {string} known
 */
export function refuseOthers(others, known) {
  const [name] = Object.keys(others);
  if (name !== undefined) throw new Invalid(`There is no option "${name}". Use: ${known}.`);
}

/**
 * The options, if they are an object with no other keys. Destructuring alone would take a number,
 * or a misspelt key, for no option at all.
 * @template {object} Options
 * @param {Options | undefined} options
 * @param {string} known
 * @returns {Partial<Options>}
 */
export function only(options, known) {
  if (options === undefined) return {};
  requireOptions(options, `{ ${known} }`);
  const names = known.split(", ");
  const others = Object.entries(options).filter(([name]) => !names.includes(name));
  refuseOthers(Object.fromEntries(others), known);
  return options;
}

/**
 * The signal of a call that has no other option.
 * @param {{signal?: AbortSignal} | undefined} options
 */
export function signalOf(options) {
  return only(options, "signal").signal;
}

/**
 * As text, every object would be one and the same worker, and so would every NaN.
 * @param {unknown} worker
 */
export function requireWorker(worker) {
  const isName = typeof worker === "string" || typeof worker === "bigint";
  if (worker == null || isName || Number.isFinite(worker)) return;
  const found = typeof worker === "number" ? worker : kindOf(worker);
  throw new Invalid(`A worker's name is a string or a number, not ${found}.`);
}

/**
 * A step's options, as its query string.
 * @param {Omit<StepOptions, "hessian" | "signal">} options
 */
export function toQuery({ loss, weight, lr, optimizer, groups, ...others }) {
  refuseOthers(others, "loss, hessian, weight, lr, optimizer, groups, signal");
  let query = "";
  for (const [name, value] of Object.entries({ loss, weight, lr })) {
    if (value == null) continue;
    if (typeof value !== "number") {
      throw new Invalid(`${name} must be a number, not ${kindOf(value)}.`);
    }
    query += `&${name}=${encodeURIComponent(value)}`;
  }
  for (const [name, value] of Object.entries({ optimizer, groups })) {
    if (value != null) query += `&${name}=${encodeURIComponent(toJson(value))}`;
  }
  return query;
}

/**
 * A query string of the fields that are given.
 * @param {Record<string, string | number | null | undefined>} fields
 */
export function queryOf(fields) {
  return Object.entries(fields)
    .flatMap(([name, value]) => (value == null ? [] : `${name}=${encodeURIComponent(value)}`))
    .join("&");
}

/**
 * Settings with their `bounds` by name, as the protocol has them.
 * @template {{bounds?: any}} Settings
 * @param {Settings} settings
 * @param {{name: string}[]} tensors
 * @returns {Settings}
 */
export function withNamedBounds(settings, tensors) {
  const { bounds } = settings;
  if (!Array.isArray(bounds)) return settings;
  if (tensors.length !== 1) {
    throw new Invalid("With several tensors, give bounds by name: { k: [0, null] }.");
  }
  const sides = bounds.some(isList) ? sidesOf(bounds) : bounds;
  return { ...settings, bounds: { [tensors[0].name]: sides } };
}

/**
 * From a pair for each value, as SciPy takes them, to all the lows and all the highs.
 * @param {any[]} pairs
 */
function sidesOf(pairs) {
  if (!pairs.every((pair) => pair == null || (Array.isArray(pair) && pair.length === 2))) {
    throw new Invalid(
      "As a list, bounds is [low, high] in numbers, or one such pair for each value. " +
        "Give arrays of lows and highs by name: { w: [lows, highs] }.",
    );
  }
  return [0, 1].map((side) => Array.from(pairs, (pair) => pair?.[side] ?? null));
}
