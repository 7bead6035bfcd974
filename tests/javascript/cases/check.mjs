// Assertions that a browser has too.

const shown = (value) =>
  JSON.stringify(value, (_, each) => {
    if (ArrayBuffer.isView(each)) return { [each.constructor.name]: Array.from(each) };
    return each === undefined || (typeof each === "number" && !isFinite(each)) ? `${each}` : each;
  });

/** The same values, in the same kinds of array. */
export function equal(found, wanted) {
  if (shown(found) !== shown(wanted)) throw new Error(`${shown(found)} is not ${shown(wanted)}`);
}

export function near(found, wanted, tolerance = 1e-4) {
  const isNear = (value, i) => Math.abs(value - found[i]) <= tolerance;
  if (found.length !== wanted.length || !wanted.every(isNear)) {
    throw new Error(`${shown(found)} is not near ${shown(wanted)}`);
  }
}

export function matches(text, pattern) {
  if (!pattern.test(text)) throw new Error(`${shown(text)} does not match ${pattern}`);
}

/** Gives the error, which must be of this kind and match the pattern. */
export async function rejects(action, kind, pattern) {
  try {
    await action();
  } catch (error) {
    if (!(error instanceof kind)) throw error;
    matches(error.message, pattern);
    return error;
  }
  throw new Error(`There was no error that matches ${pattern}`);
}

export const SGD = { optimizer: { name: "sgd", lr: 1 } };
