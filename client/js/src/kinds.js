// What kind of value the caller has given.

/**
 * An array or a typed array.
 * @param {unknown} value
 * @returns {value is ArrayLike<any>}
 */
export function isList(value) {
  return Array.isArray(value) || (ArrayBuffer.isView(value) && "length" in value);
}

/**
 * An object that keeps its contents in its own keys, unlike a Map or a Promise.
 * @param {unknown} value
 */
export function isObject(value) {
  return Object.prototype.toString.call(value) === "[object Object]";
}

/**
 * For a message: "a string", "a Promise", "undefined".
 * @param {any} value
 */
export function kindOf(value) {
  if (value == null) return String(value);
  const name = typeof value === "object" ? (value.constructor?.name ?? "Object") : typeof value;
  return `${/^[aeio]/i.test(name) ? "an" : "a"} ${name}`;
}
