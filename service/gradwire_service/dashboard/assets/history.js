// A session's history, as the service gives it: a list of points in order of step.
// A point holds the true values at its step. With a `stretch`, it also sums up its neighbours.

import { pathOf, read, readSession } from "./api.js";

const PLAIN_KEYS = ["loss", "metric", "lr", "grad_norm", "update_norm", "staleness"];
const NAMED = "metrics.";

/** The key of the metric with this name, or of the unnamed one. */
export const metricKey = (name) => (name == null ? "metric" : NAMED + name);

/** The name in a named metric's key. Any other key gives null. */
export const metricName = (key) => (key.startsWith(NAMED) ? key.slice(NAMED.length) : null);

/**
 * Each quantity that was sent at a point's step, as `[key, { step, value, notFinite }]`.
 * If the value is null, `notFinite` is "NaN", "Infinity" or "-Infinity".
 */
export function sentAt(point) {
  const notFinite = (key) => point.not_finite?.[key] ?? null;
  const entry = (key, value) => [key, { step: point.step, value, notFinite: notFinite(key) }];
  const plain = PLAIN_KEYS.filter((key) => point[key] != null || notFinite(key));
  return [
    ...plain.map((key) => entry(key, point[key])),
    ...Object.entries(point.metrics ?? {}).map(([name, value]) => entry(metricKey(name), value)),
  ];
}

/** The latest of `sentAt` for each quantity that was ever sent, by its key. */
export const latestValues = (points) => Object.fromEntries(points.flatMap(sentAt));

/** The last step that a history tells of. */
export const lastStep = (points) =>
  points.reduce((last, { step, stretch }) => Math.max(last, stretch?.last ?? step), 0);

/** The steps from `first` to `last` in about so many `points` a series: `{ points, thinned }`. */
export const readRange = (id, [first, last], points, signal) =>
  read(`${pathOf(id)}/history?${new URLSearchParams({ first, last, points })}`, signal);

/** Makes a function that reads a session, and reads its history only if the session changed. */
export function follow(id, signal) {
  let points, seenAt;
  return async () => {
    const session = await readSession(id, signal);
    if (session.updated_at !== seenAt) {
      ({ points } = await read(`${pathOf(id)}/history`, signal));
      seenAt = session.updated_at;
    }
    return { session: caughtUp(session, points), points };
  };
}

/** A solver's update has no rate. */
const isUpdate = (point) => point.lr != null || point.update_norm != null;

/** The history is read after the session. Figures that lag behind the charts look like a fault. */
function caughtUp(session, points) {
  const update = points.findLast(isUpdate);
  if (!update || update.step <= session.history_step) return session;
  const { loss } = latestValues(points.filter(isUpdate));
  return {
    ...session,
    step: session.step + update.step - session.history_step,
    history_step: update.step,
    loss: update.loss,
    last_loss: loss ? { step: loss.step, value: loss.value, not_finite: loss.notFinite } : null,
  };
}
