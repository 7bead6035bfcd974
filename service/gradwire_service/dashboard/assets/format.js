// Values as people read them.

import { now } from "./api.js";

export const ABSENT = "–";

const grouped = new Intl.NumberFormat("en");
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const UNITS = Object.entries({ d: 86400, h: 3600, min: 60, s: 1 });

export const count = (value) => (value == null ? ABSENT : grouped.format(value));
export const size = (value) => compact.format(value);
export const plural = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;

/** The service writes what is not finite as a string, such as "NaN". */
export function number(value, digits = 4) {
  if (typeof value !== "number") return value ?? ABSENT;
  const rounded = Number(value.toPrecision(digits));
  const isPlain = rounded === 0 || (Math.abs(rounded) >= 1e-3 && Math.abs(rounded) < 1e6);
  return isPlain ? String(rounded) : rounded.toExponential().replace("e+", "e");
}

export function ago(moment) {
  const seconds = now() - moment;
  const [unit, length] = UNITS.find(([, length]) => seconds >= 2 * length) ?? [];
  return unit ? `${Math.floor(seconds / length)} ${unit} ago` : "just now";
}

/** Running means heard from within a few of its own steps, however slow those are. */
export function isRunning({ steps_per_second: pace, updated_at }) {
  return pace > 0 && now() - updated_at < Math.max(5, 3 / pace);
}

export function pace(session) {
  if (!isRunning(session)) return ABSENT;
  const value = session.steps_per_second;
  return value >= 100 ? count(Math.round(value)) : number(value, 3);
}

export const setting = (value) =>
  typeof value === "string" ? value : JSON.stringify(value ?? null);

/** The last value of a quantity in a history. */
export const latest = (points, key) => points.findLast((point) => point[key] != null)?.[key];
