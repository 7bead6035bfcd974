// Values as people read them.

import { now } from "./api.js";

export const ABSENT = "–";

const grouped = new Intl.NumberFormat("en");
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const BYTE_UNITS = ["B", "kB", "MB", "GB", "TB", "PB"];
const UNITS = Object.entries({ d: 86400, h: 3600, min: 60, s: 1 });

export const count = (value) => (value == null ? ABSENT : grouped.format(value));
export const size = (value) => compact.format(value);

export function bytes(value) {
  const rounded = Number(value.toPrecision(3));
  const power = Math.max(
    BYTE_UNITS.findLastIndex((_, power) => rounded >= 1000 ** power),
    0,
  );
  return `${number(rounded / 1000 ** power, 3)} ${BYTE_UNITS[power]}`;
}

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

export const atStep = (step) => `at step ${count(step)}`;

/** A value that was sent, by its own name if it was not finite. */
export const reading = ({ value, notFinite }) => notFinite ?? number(value);

/** The latest loss that was sent, with a note on which step it is of. */
export function loss({ loss: own, last_loss: last }) {
  // A row that an older release stored has a loss, but not its step.
  if (!last) return { value: own, text: number(own), note: own == null ? "not sent" : null };
  // Once a run with a goal is done, it goes back to its best point, and `loss` is that point's.
  if (own != null && own !== last.value) return { value: own, text: number(own), note: "best" };
  return {
    value: last.value,
    text: last.not_finite ?? number(last.value),
    note: atStep(last.step),
  };
}

/** A fork or a restored session has steps and a pace, but took none of them itself. */
export const hasStepped = (session) => session.stepped_at != null;

/** Whether a moment is within a few steps of now, however slow their `pace` is. */
export const isRecent = (moment, pace) => now() - moment < Math.max(5, pace ? 3 / pace : 0);

export const isRunning = (session) =>
  hasStepped(session) && isRecent(session.stepped_at, session.steps_per_second);

export const lastActivity = (session) =>
  hasStepped(session)
    ? `last step ${ago(session.stepped_at)}`
    : `changed ${ago(session.updated_at)}`;

export const speed = (value) => (value >= 100 ? count(Math.round(value)) : number(value, 3));
export const pace = (session) => (isRunning(session) ? speed(session.steps_per_second) : ABSENT);

export const setting = (value) =>
  typeof value === "string" ? value : JSON.stringify(value ?? null);
