// Reads the descriptions of listed sessions that may be held up, to learn who they wait for.

import { mayBeHeldUp } from "../activity.js";
import { findSession } from "../api.js";

const MOST_READ_AT_A_TIME = 4;
const FRESH_MS = 10_000; // Who is awaited changes with the time alone, as workers fall silent.

export function heldUpSessions(signal) {
  let known = new Map();

  /** Reads only a few each time, so that hundreds of stalled runs are no load on the service. */
  async function refresh(sessions) {
    const held = sessions.filter(mayBeHeldUp);
    known = new Map(held.map((session) => [session.id, entryOf(session)]));
    const readAt = (session) => entryOf(session)?.readAt ?? -FRESH_MS;
    const due = held
      .filter((session) => performance.now() - readAt(session) >= FRESH_MS)
      .sort((a, b) => readAt(a) - readAt(b) || b.updated_at - a.updated_at);
    await Promise.all(due.slice(0, MOST_READ_AT_A_TIME).map(learn));
  }

  async function learn({ id }) {
    // One that cannot be read is shown without names, and must not keep the others from their turn.
    const description = await findSession(id, signal).catch(() => null);
    known.set(id, { description, readAt: performance.now() });
  }

  function entryOf({ id, updated_at }) {
    const entry = known.get(id);
    return entry?.description?.updated_at < updated_at ? undefined : entry;
  }

  return { refresh, descriptionOf: (session) => entryOf(session)?.description ?? undefined };
}
