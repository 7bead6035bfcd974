// Reads a rate as people type it. A number field would not do: browsers drop a comma from one.

const DECIMAL = /^\+?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/i;
const FULL_WIDTH = /[\uff01-\uff5e]/g;
const MINUS_SIGNS = /[\u2010-\u2013\u2212]/g;

// A comma groups thousands somewhere in the world. So does a point, where decimals have a comma.
const hasDecimalComma = (0.5).toLocaleString().includes(",");
const LIKE_THOUSANDS = hasDecimalComma ? /^\+?[1-9]\d{0,2}[.,]\d{3}$/ : /^\+?[1-9]\d{0,2},\d{3}$/;

/** The number, or an error that says how to write it. A point and a comma mean the same. */
export function readRate(typed) {
  const text = typed
    .trim()
    .replace(FULL_WIDTH, (character) => character.normalize("NFKC"))
    .replace(MINUS_SIGNS, "-");
  const decimal = text.replace(",", ".");
  const rate = Number(decimal);
  if (rate < 0) throw new Error("A rate cannot be negative.");
  if (!DECIMAL.test(decimal)) throw new Error("Write the rate as a number, such as 0.001 or 1e-3.");
  if (LIKE_THOUSANDS.test(text)) {
    throw new Error(
      `${text} can be read in two ways. Write ${text}0 or ${text.replace(/[.,]/, "")}.`,
    );
  }
  if (rate === Infinity) throw new Error("This rate is too large.");
  if (rate === 0 && /^[^e]*[1-9]/i.test(text)) throw new Error("This rate is too close to 0.");
  return rate;
}
