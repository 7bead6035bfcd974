// One tensor as the caller holds it: a number, a typed array, or arrays of those to any depth.

/** @import { Floats } from "../types/index.js" */

import { Invalid } from "./errors.js";
import { isList, kindOf } from "./kinds.js";

/** @param {readonly number[]} shape */
export function sizeOf(shape) {
  return shape.reduce((product, length) => product * length, 1);
}

/**
 * The shape along each first element. `read` checks the others.
 * @param {unknown} tensor
 */
export function shapeOf(tensor) {
  const shape = [];
  for (let part = tensor; isList(part); part = part[0]) shape.push(part.length);
  return shape;
}

/**
 * Copies a tensor of this shape, or its flat form, into `flat`.
 * @param {string} name
 * @param {unknown} tensor
 * @param {readonly number[]} shape
 * @param {Floats} flat
 */
export function read(name, tensor, shape, flat, start = 0) {
  let at = start;
  eachRow(name, tensor, shape, (row) => {
    flat.set(row, at);
    at += row.length;
  });
}

/**
 * Throws unless `write` could change this tensor, and keep it on the service's bits.
 * @param {string} name
 * @param {unknown} tensor
 * @param {readonly number[]} shape
 * @param {string} dtype
 */
export function requireWritable(name, tensor, shape, dtype) {
  eachRow(name, tensor, shape, (row) => {
    if (Array.isArray(row)) {
      if (Object.isFrozen(row) && row.length) throw frozen(name);
    } else if (!(isFloat64(row) || (isFloat32(row) && dtype === "float32"))) {
      throw new Invalid(
        `"${name}" is ${kindOf(row)}, which cannot hold the session's ${dtype} values. ` +
          "Use a Float64Array, or Float32Arrays alone in a float32 session.",
      );
    }
  });
}

/** @param {string} name */
export function frozen(name) {
  return new Invalid(`"${name}" is frozen, so it cannot be updated in place. Pass a copy.`);
}

/**
 * Replaces the values of an array with those of `flat`, or adds those in the precision of `flat`.
 * @param {any} tensor
 * @param {Floats} flat
 * @param {number} start
 * @param {boolean} adds
 * @returns {number} Where the next values start.
 */
export function write(tensor, flat, start, adds) {
  const { length } = tensor;
  if (isList(tensor[0])) {
    for (const row of tensor) start = write(row, flat, start, adds);
    return start;
  }
  if (!adds) for (let i = 0; i < length; i++) tensor[i] = flat[start + i];
  else if (isFloat32(flat)) addFloat32(tensor, flat, start);
  else addFloat64(tensor, flat, start);
  return start + length;
}

// Two loops, since an engine compiles each for the arrays that it has seen there.

/** @type {(row: Floats | number[], deltas: Floats, start: number) => void} */
function addFloat32(row, deltas, start) {
  for (let i = 0, n = row.length; i < n; i++) row[i] = Math.fround(row[i] + deltas[start + i]);
}

/** @type {(row: Floats | number[], deltas: Floats, start: number) => void} */
function addFloat64(row, deltas, start) {
  for (let i = 0, n = row.length; i < n; i++) row[i] += deltas[start + i];
}

/**
 * Whether all the values are in Float32Arrays.
 * @param {unknown} tensor
 * @returns {boolean}
 */
export function isFloat32(tensor) {
  if (Array.isArray(tensor)) return tensor.length > 0 && tensor.every(isFloat32);
  return tagOf(tensor) === "Float32Array";
}

/** @param {unknown} row */
function isFloat64(row) {
  return tagOf(row) === "Float64Array";
}

/**
 * Unlike `instanceof`, this knows the arrays of a frame, or of a test runner's sandbox.
 * @param {any} value
 */
function tagOf(value) {
  return value?.[Symbol.toStringTag];
}

/**
 * Checks a tensor against a shape, and visits each run of numbers in row-major order.
 * @param {string} name
 * @param {unknown} tensor
 * @param {readonly number[]} shape
 * @param {(row: ArrayLike<number>) => void} visit
 */
function eachRow(name, tensor, shape, visit) {
  if (typeof tensor !== "number" && !isList(tensor)) {
    throw new Invalid(
      `"${name}" must be a number, an array or a typed array, not ${kindOf(tensor)}.`,
    );
  }
  const found = shapeOf(tensor);
  if (found.length > 1 ? `${found}` !== `${shape}` : sizeOf(found) !== sizeOf(shape)) {
    const flat = shape.length > 1 ? `, or ${sizeOf(shape)} values in a row` : "";
    throw new Invalid(`"${name}" has the shape [${found}], and must have [${shape}]${flat}.`);
  }

  /** @type {(part: unknown, depth: number) => void} */
  const walk = (part, depth) => {
    if (!isList(part) || part.length !== found[depth]) {
      throw new Invalid(
        `The rows of "${name}" differ in length. Put separate tensors in an object: { w, b }.`,
      );
    }
    if (depth + 1 < found.length) for (let i = 0; i < part.length; i++) walk(part[i], depth + 1);
    else visit(numbers(name, part));
  };
  if (typeof tensor === "number") visit([tensor]);
  else walk(tensor, 0);
}

/**
 * A typed array would turn a hole into NaN, and null into 0, without a word.
 * @param {string} name
 * @param {ArrayLike<any>} row
 */
function numbers(name, row) {
  const count = Array.isArray(row) ? row.length : Math.min(row.length, 1);
  for (let i = 0; i < count; i++) {
    if (typeof row[i] !== "number") {
      throw new Invalid(`"${name}" holds ${kindOf(row[i])} at index ${i}, in place of a number.`);
    }
  }
  return row;
}
