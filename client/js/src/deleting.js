// Deleting one session, and never a later one that has taken its id.

/** @import { Link, Request } from "./link.js" */
/** @import { Reply } from "./replies.js" */

import { Conflict, Invalid, NotFound } from "./errors.js";
import { documentOf } from "./replies.js";

/**
 * Deletes the session that was made at `createdAt`, unless it is gone already.
 *
 * A caller that has loaded a later session's parameters, as after `LostData`, has gone over to that
 * session. Its `stamp` shows that, and then that session is the one to delete.
 * @param {Link} link
 * @param {string} path
 * @param {number} createdAt
 * @param {string | null} stamp
 * @param {AbortSignal | undefined} signal
 * @returns {Promise<void>}
 */
export async function remove(link, path, createdAt, stamp, signal) {
  try {
    await link.resend((attempt) => removeOnce(attempt, path, createdAt), signal);
  } catch (error) {
    if (!(error instanceof NotFound)) throw error;
    if (!stamp || !("created_at" in error.facts)) return;
    const later = await link.call("GET", path, undefined, signal).catch((failure) => {
      if (!(failure instanceof NotFound || failure instanceof Conflict)) throw failure;
    });
    if (later?.stamp === stamp) await remove(link, path, later.created_at, null, signal);
  }
}

/**
 * @param {(request: Request) => Promise<Reply>} attempt
 * @param {string} path
 * @param {number} createdAt
 */
async function removeOnce(attempt, path, createdAt) {
  try {
    await attempt({ method: "DELETE", path: `${path}?created_at=${createdAt}` });
    return;
  } catch (error) {
    if (!(error instanceof Invalid)) throw error;
  }
  // Release 0.1.0 refuses the query string, so look first.
  try {
    if (documentOf(await attempt({ method: "GET", path })).created_at !== createdAt) return;
  } catch (error) {
    if (!(error instanceof Conflict)) throw error; // Delete an unreadable session too.
  }
  await attempt({ method: "DELETE", path });
}
