// The caller's parameters or gradients: one tensor, or objects that hold tensors to any depth.

import { Invalid } from "./errors.js";
import { isObject, kindOf } from "./kinds.js";

/**
 * A tensor and where it is kept, since a number can only be updated through its holder.
 * @typedef {{value: any, holder?: any, key?: string}} Leaf
 */

/** The name of a tensor that comes without one, as in the Python client. */
export const LONE_NAME = "w";

/**
 * Each tensor under its dotted path, such as "layers.0.w". Null and undefined are left out.
 * @param {unknown} tree
 * @returns {Map<string, Leaf>}
 */
export function leavesOf(tree, loneName = LONE_NAME) {
  if (!isBranch(tree)) return new Map([[loneName, { value: tree }]]);
  const leaves = new Map();
  /** @type {(holder: any, prefix: string) => void} */
  const collect = (holder, prefix) => {
    for (const key of Object.keys(holder)) {
      const [name, value] = [prefix + key, holder[key]];
      if (isBranch(value)) collect(value, `${name}.`);
      else if (leaves.has(name)) throw new Invalid(`Two tensors have the name "${name}".`);
      else if (value != null) leaves.set(name, { value, holder, key });
    }
  };
  collect(tree, "");
  return leaves;
}

/**
 * The same tree, with what `change` makes of each tensor.
 * @param {any} tree
 * @param {(tensor: any) => any} change
 * @returns {any}
 */
export function mapLeaves(tree, change) {
  if (tree == null) return tree;
  if (!isBranch(tree)) return change(tree);
  if (Array.isArray(tree)) return tree.map((child) => mapLeaves(child, change));
  const entries = Object.entries(tree).map(([key, child]) => [key, mapLeaves(child, change)]);
  return Object.fromEntries(entries);
}

/**
 * Unlike structuredClone, this copies only a view's own part of its buffer, and reads proxies.
 * @template T
 * @param {T} tree
 * @returns {T}
 */
export function copyOf(tree) {
  /** @type {(tensor: any) => any} */
  const copy = (tensor) =>
    Array.isArray(tensor) ? tensor.map(copy) : (tensor?.slice?.() ?? tensor);
  return mapLeaves(tree, copy);
}

/**
 * Whether this is the sparse gradient of some rows.
 * @param {any} value
 */
export function isRows(value) {
  return isObject(value) && Object.hasOwn(value, "indices") && Object.hasOwn(value, "values");
}

/** @param {unknown} node */
function isBranch(node) {
  return Array.isArray(node) ? isObject(node[0]) : isObject(node) && !isRows(node);
}

/**
 * @param {unknown} tree
 * @param {string} what
 */
export function requireTree(tree, what) {
  if (typeof tree !== "object" || tree === null) {
    throw new Invalid(`${what} must be an array, or an object of tensors, not ${kindOf(tree)}.`);
  }
}
