// The safetensors format: the length of a JSON header, the header, and the tensors' bytes.

import { joined } from "./exchange.js";

/** @typedef {Float32Array | Float64Array | BigInt64Array} Values */
/** @typedef {Map<string, {shape: readonly number[], values: Values}>} Entries */

const TYPES = { F32: Float32Array, F64: Float64Array, I64: BigInt64Array };
const LENGTH_BYTES = 8;

/** @param {Entries} entries */
export function dump(entries) {
  const header = Object.create(null);
  const pieces = [];
  let offset = 0;
  // Widest first, so that each tensor is aligned.
  const width = (/** @type {{values: Values}} */ entry) => entry.values.BYTES_PER_ELEMENT;
  for (const [name, { shape, values }] of [...entries].sort((a, b) => width(b[1]) - width(a[1]))) {
    const [dtype] = Object.entries(TYPES).find(([, type]) => values instanceof type) ?? [];
    header[name] = { dtype, shape, data_offsets: [offset, (offset += values.byteLength)] };
    pieces.push(new Uint8Array(values.buffer, values.byteOffset, values.byteLength));
  }
  const text = new TextEncoder().encode(JSON.stringify(header));
  const padding = new TextEncoder().encode(" ".repeat(-text.length & 7));
  const length = BigUint64Array.of(BigInt(text.length + padding.length));
  return joined([new Uint8Array(length.buffer), text, padding, ...pieces]);
}

/**
 * Reads a file that the service wrote. It throws if the file was cut short.
 * @param {Uint8Array<ArrayBuffer>} file
 * @returns {Entries}
 */
export function load({ buffer }) {
  const length = Number(new DataView(buffer).getBigUint64(0, true));
  const text = new TextDecoder().decode(new Uint8Array(buffer, LENGTH_BYTES, length));
  /** @type {Record<string, {dtype: keyof typeof TYPES, shape: number[], data_offsets: number[]}>} */
  const { __metadata__, ...header } = JSON.parse(text);
  const entries = new Map();
  for (const [name, { dtype, shape, data_offsets }] of Object.entries(header)) {
    const [start, end] = data_offsets.map((offset) => LENGTH_BYTES + length + offset);
    const bytes = new Uint8Array(buffer, start, end - start).slice(); // A copy is aligned.
    entries.set(name, { shape, values: new TYPES[dtype](bytes.buffer) });
  }
  return entries;
}
