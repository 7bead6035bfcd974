// A session's history, as the service gives it.

import { pathOf, read } from "./api.js";

const QUANTITY_KEYS = ["loss", "metric", "lr", "grad_norm", "update_norm", "staleness"];

/** Each quantity that was sent at a point's step, as [key, value]. Not finite, it is null. */
function sentAt(point) {
  const named = Object.entries(point.metrics ?? {}).map(([name, v]) => [`metrics.${name}`, v]);
  const wasSent = (key) => point[key] != null || point.not_finite?.[key];
  return [...QUANTITY_KEYS.filter(wasSent).map((key) => [key, point[key]]), ...named];
}

/**
 * For each quantity that was ever sent, by its key ("loss", "metrics.NAME"), the latest
 * `{ step, value, notFinite }`. `notFinite` is "NaN", "Infinity", "-Infinity" or null.
 */
export function latestValues(points) {
  const latest = {};
  for (const point of points) {
    for (const [key, value] of sentAt(point)) {
      latest[key] = { step: point.step, value, notFinite: point.not_finite?.[key] ?? null };
    }
  }
  return latest;
}

/** A point of the history is an update's, or holds only a metric. A solver's has no rate. */
export const isUpdate = (point) => point.lr != null || point.update_norm != null;

/** Makes a function that reads a session, and reads its history only if the session changed. */
export function follow(id, signal) {
  let points, seenAt;
  return async () => {
    const session = await read(pathOf(id), signal);
    if (session.updated_at !== seenAt) {
      ({ points } = await read(`${pathOf(id)}/history`, signal));
      seenAt = session.updated_at;
    }
    // The history was read later. Figures that lag behind the charts would look like a fault.
    const { step, loss } = points.findLast(isUpdate) ?? {};
    const since = step - session.history_step;
    const later = { step: session.step + since, history_step: step, loss };
    return { session: since > 0 ? { ...session, ...later } : session, points };
  };
}
