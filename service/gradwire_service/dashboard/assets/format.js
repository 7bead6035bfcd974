// Values as people read them.

import { now } from "./api.js";

export const ABSENT = "–";

const grouped = new Intl.NumberFormat("en");
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const UNITS = Object.entries({ d: 86400, h: 3600, min: 60, s: 1 });

export const count = (value) => (value == null ? ABSENT : grouped.format(value));
export const size = (value) => compact.format(value);
export const plural = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;

export function number(value, digits = 4) {
  if (value == null) return ABSENT;
  const rounded = Number(value.toPrecision(digits));
  // The largest floats round up to infinity.
  if (!Number.isFinite(rounded)) return value.toPrecision(digits).replace("e+", "e");
  const isPlain = rounded === 0 || (Math.abs(rounded) >= 1e-3 && Math.abs(rounded) < 1e6);
  return isPlain ? String(rounded) : rounded.toExponential().replace("e+", "e");
}

export function ago(moment) {
  const seconds = now() - moment;
  const [unit, length] = UNITS.find(([, length]) => seconds >= 2 * length) ?? [];
  return unit ? `${Math.floor(seconds / length)} ${unit} ago` : "just now";
}

/** After a resume the charts count on from the checkpoint, while `step` never goes back. */
export function step(session) {
  const [own, charted] = [session.step, session.history_step].map((value) => count(value));
  return own === charted ? own : `${own} (${charted} in the charts)`;
}

/** Heard from within a few of its own steps, however slow. A new fork only inherits a pace. */
export function isRunning({ steps_per_second: pace, created_at, updated_at }) {
  return pace > 0 && updated_at > created_at && now() - updated_at < Math.max(5, 3 / pace);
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
