// Tensors in the body of a request or a reply: raw where that can be, and otherwise safetensors.

/** @import { Floats, SessionInfo } from "../types/index.js" */
/** @import { Layout } from "./layout.js" */
/** @import { Reply } from "./replies.js" */
/** @import { Leaf } from "./trees.js" */

import { Invalid, Unreachable } from "./errors.js";
import { isList } from "./kinds.js";
import { FLOATS } from "./layout.js";
import * as safetensors from "./safetensors.js";
import * as tensors from "./tensors.js";
import { isRows } from "./trees.js";

/** @typedef {{type: string, bytes: Uint8Array<ArrayBuffer>}} Body */

export const SAFETENSORS = "application/x-safetensors";
const RAW = "application/octet-stream";
const INDICES = "__indices__.";
const HESSIAN = "__hessian__";

/** Encodes and decodes one session's tensors. Every body is a copy of the caller's values. */
export class Bodies {
  #layout;

  /**
   * @param {Layout} layout
   * @param {SessionInfo} info
   */
  constructor(layout, { ordered, wire }) {
    this.#layout = layout;
    /** Under a `wire`, raw bodies must be in its codecs, but safetensors hold plain values. */
    this.type = ordered && !wire ? RAW : SAFETENSORS;
  }

  /**
   * @param {Map<string, Leaf>} leaves
   * @param {unknown} [hessian]
   * @returns {Body}
   */
  encode(leaves, hessian) {
    const layout = this.#layout;
    const isDense = ![...leaves.values()].some(({ value }) => isRows(value));
    if (this.type === RAW && hessian == null && isDense && leaves.size === layout.tensors.length) {
      return { type: RAW, bytes: new Uint8Array(layout.gather(leaves).buffer) };
    }
    /** @type {safetensors.Entries} */
    const entries = new Map();
    for (const [name, { value }] of leaves) {
      const { shape } = layout.tensor(name);
      if (isRows(value)) {
        const indices = indicesOf(name, value.indices);
        entries.set(INDICES + name, { shape: [indices.length], values: indices });
        entries.set(name, this.#entry(name, value.values, [indices.length, ...shape.slice(1)]));
      } else {
        entries.set(name, this.#entry(name, value, shape));
      }
    }
    if (hessian != null) {
      const values = new Float64Array(layout.size ** 2);
      const shape = [layout.size, layout.size];
      tensors.read("hessian", hessian, shape, values);
      entries.set(HESSIAN, { shape, values });
    }
    return { type: SAFETENSORS, bytes: safetensors.dump(entries) };
  }

  /**
   * All the layout's values. Those that the reply leaves out are -0, which added to any number
   * gives the same bits.
   * @param {Reply} reply
   * @returns {Floats}
   */
  decode({ headers, bytes }) {
    const isRaw = headers.get("content-type") === RAW;
    try {
      if (isRaw) return this.#fromRaw(bytes, placesIn(headers.get("gradwire-skip")));
      return this.#fromNamed(safetensors.load(bytes));
    } catch (cause) {
      // Through a proxy that gives no length, `fetch` takes such a reply for a whole one.
      throw new Unreachable(`The reply was cut short, at ${bytes.length} bytes.`, { cause });
    }
  }

  /**
   * @param {Uint8Array<ArrayBuffer>} bytes
   * @param {(place: number) => boolean} isSkipped
   */
  #fromRaw(bytes, isSkipped) {
    const { dtype, size, tensors: all } = this.#layout;
    const sent = all.filter((_, place) => !isSkipped(place));
    const count = sent.reduce((sum, tensor) => sum + tensor.size, 0);
    const values = new FLOATS[dtype](bytes.buffer, 0, count);
    if (count === size) return values;
    const flat = this.#layout.floats().fill(-0);
    let start = 0;
    for (const { offset, size } of sent) flat.set(values.subarray(start, (start += size)), offset);
    return flat;
  }

  /**
   * @param {string} name
   * @param {unknown} tensor
   * @param {readonly number[]} shape
   */
  #entry(name, tensor, shape) {
    const values = this.#layout.floats(tensors.sizeOf(shape));
    tensors.read(name, tensor, shape, values);
    return { shape, values };
  }

  /** @param {safetensors.Entries} entries */
  #fromNamed(entries) {
    const flat = this.#layout.floats().fill(-0);
    for (const { name, shape, offset } of this.#layout.tensors) {
      const values = /** @type {Floats | undefined} */ (entries.get(name)?.values);
      const indices = entries.get(INDICES + name)?.values;
      if (!values) continue;
      if (!indices) flat.set(values, offset);
      const width = tensors.sizeOf(shape.slice(1));
      indices?.forEach((index, row) => {
        flat.set(values.subarray(row * width, (row + 1) * width), offset + Number(index) * width);
      });
    }
    return flat;
  }
}

/**
 * @param {string | null} list Places in the layout, as in "0,4-7".
 * @returns {(place: number) => boolean}
 */
function placesIn(list) {
  const spans = list ? list.split(",").map((span) => span.split("-").map(Number)) : [];
  return (place) => spans.some(([first, last = first]) => first <= place && place <= last);
}

/**
 * @param {string} name
 * @param {unknown} indices
 */
function indicesOf(name, indices) {
  const isWhole = (/** @type {unknown} */ index) =>
    typeof index === "bigint" || Number.isInteger(index);
  if (!isList(indices) || !Array.from(indices).every(isWhole)) {
    throw new Invalid(`The indices of "${name}" must be an array of whole numbers.`);
  }
  return BigInt64Array.from(indices, (index) => BigInt(index));
}
