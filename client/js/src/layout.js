// Moves values between the caller's trees and one flat array in the session's order.

/** @import { Dtype, Floats, PlacedTensor, Shapes } from "../types/index.js" */
/** @import { Leaf } from "./trees.js" */

import { Invalid } from "./errors.js";
import * as tensors from "./tensors.js";
import { LONE_NAME, copyOf, leavesOf, requireTree } from "./trees.js";

export const FLOATS = { float32: Float32Array, float64: Float64Array };

/** The names, shapes and order of a session's tensors, and their dtype. */
export class Layout {
  #byName;

  /**
   * @param {{name: string, shape: readonly number[]}[]} shapes
   * @param {Dtype} dtype
   */
  constructor(shapes, dtype) {
    if (!Object.hasOwn(FLOATS, dtype)) {
      throw new Invalid(`dtype must be "float32" or "float64", not ${JSON.stringify(dtype)}.`);
    }
    this.dtype = dtype;
    this.size = 0;
    /** @type {(PlacedTensor & {size: number})[]} */
    this.tensors = shapes.map(({ name, shape }) => {
      const placed = { name, shape: [...shape], offset: this.size, size: tensors.sizeOf(shape) };
      this.size += placed.size;
      return placed;
    });
    this.#byName = new Map(this.tensors.map((tensor) => [tensor.name, tensor]));
  }

  /**
   * The layout of a new session. `shapes` gives those of flat arrays, or stands for `params`.
   * @param {unknown} params
   * @param {Shapes | undefined} shapes
   * @param {Dtype | undefined} dtype
   */
  static of(params, shapes, dtype) {
    const listed = Array.isArray(shapes) && shapes.map(({ name, shape }) => [name, shape]);
    const given = new Map(/** @type {[string, any][]} */ (listed || Object.entries(shapes ?? {})));
    const named = new Map();
    if (params != null || !given.size) {
      requireTree(params, "Without `shapes`, the parameters");
      const leaves = [...leavesOf(params, given.size === 1 ? [...given.keys()][0] : LONE_NAME)];
      for (const [name, { value }] of leaves) named.set(name, tensors.shapeOf(value));
      if (leaves.every(([, { value }]) => tensors.isFloat32(value))) dtype ??= "float32";
    }
    if (!named.size && !given.size) throw new Invalid("The parameters hold no tensor.");
    for (const [name, shape] of given) named.set(name, [shape].flat());
    return new Layout(
      Array.from(named, ([name, shape]) => ({ name, shape })),
      dtype ?? "float64",
    );
  }

  /** @returns {Floats & {buffer: ArrayBuffer}} */
  floats(length = this.size) {
    return new FLOATS[this.dtype](length);
  }

  /** @param {string} name */
  tensor(name) {
    const tensor = this.#byName.get(name);
    if (tensor) return tensor;
    const names = this.tensors.slice(0, 12).map((each) => `"${each.name}"`);
    const more = this.tensors.length > names.length ? ", ..." : "";
    throw new Invalid(`There is no tensor "${name}". The session has ${names.join(", ")}${more}.`);
  }

  /**
   * The tensors that a tree has, all of which must be the session's.
   * @param {unknown} tree
   * @param {string} what
   */
  leaves(tree, what) {
    if (typeof tree !== "number") requireTree(tree, what);
    const leaves = leavesOf(tree, this.tensors[0].name);
    const [first] = leaves.values();
    if (first && !first.holder && this.tensors.length > 1) {
      throw new Invalid(`${what} must be an object that names each tensor, as there are several.`);
    }
    for (const name of leaves.keys()) this.tensor(name);
    return leaves;
  }

  /**
   * Copies every tensor into one array.
   * @param {Map<string, Leaf>} leaves
   */
  gather(leaves, flat = this.floats()) {
    for (const { name, shape, offset } of this.tensors) {
      tensors.read(name, required(leaves, name).value, shape, flat, offset);
    }
    return flat;
  }

  /**
   * The tensors of parameters, once it is certain that `write` cannot fail halfway through them.
   * @param {unknown} tree
   */
  writable(tree) {
    requireTree(tree, "The parameters");
    const leaves = this.leaves(tree, "The parameters");
    for (const { name, shape } of this.tensors) {
      const { value, holder } = required(leaves, name);
      tensors.requireWritable(name, value, shape, this.dtype);
      if (typeof value === "number" && Object.isFrozen(holder)) throw tensors.frozen(name);
    }
    return leaves;
  }

  /**
   * Adds `flat` to the tensors, or replaces them with it.
   * @param {Map<string, Leaf>} leaves From `writable`.
   * @param {Floats} flat
   * @param {boolean} adds
   */
  write(leaves, flat, adds) {
    for (const { name, offset } of this.tensors) {
      const { value, holder, key = "" } = required(leaves, name);
      const tensor = typeof value === "number" ? [value] : value;
      tensors.write(tensor, flat, offset, adds);
      if (tensor !== value) holder[key] = tensor[0];
    }
  }

  /**
   * A new tree with these values, in the form of `model`. Without one, each tensor is a view of
   * `flat` under its name, but a scalar is a number and an unnamed tensor stands alone.
   * @param {Floats} flat
   * @param {unknown} model
   * @returns {any}
   */
  tree(flat, model) {
    if (model != null) {
      const tree = copyOf(model);
      this.write(this.writable(tree), flat, false);
      return tree;
    }
    if (this.tensors.length === 1 && this.tensors[0].name === LONE_NAME) return flat;
    const entries = this.tensors.map(({ name, shape, offset, size }) => [
      name,
      shape.length ? flat.subarray(offset, offset + size) : flat[offset],
    ]);
    return Object.fromEntries(entries);
  }
}

/**
 * @param {Map<string, Leaf>} leaves
 * @param {string} name
 */
function required(leaves, name) {
  const leaf = leaves.get(name);
  if (!leaf) throw new Invalid(`The parameters need every tensor, and "${name}" is missing.`);
  return leaf;
}
