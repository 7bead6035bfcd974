// Whether a session runs, has stopped, or waits for workers.

import { now } from "./api.js";
import { h } from "./dom.js";
import * as format from "./format.js";

const MOST_NAMED = 8;
const LONG_ROUND_SECONDS = 3;

const conjunction = new Intl.ListFormat("en");

/** Whether workers may be held up. Rounds open and close all the time while all is well. */
export function mayBeHeldUp(session) {
  const { mode, round_began_at: began } = session;
  if (began == null) return mode === "ssp" && !format.isRunning(session);
  return !format.isRunning(session) || now() - began > LONG_ROUND_SECONDS;
}

/** Such as "a, b, and 1 worker not yet seen". Empty if nobody waits. */
export function awaited({ mode, roster }) {
  const { waiting_for: names, unseen, members } = roster;
  const isHeld = members.some((member) => ["waiting", "ahead"].includes(member.state));
  const nameless = format.plural(unseen, "worker") + (mode === "population" ? "" : " not yet seen");
  const parts = [
    ...names.slice(0, MOST_NAMED),
    names.length > MOST_NAMED && `${names.length - MOST_NAMED} more`,
    isHeld && unseen && nameless,
  ];
  return conjunction.format(parts.filter(Boolean));
}

/** A listed session has no roster, so `description` is its full form, where that has been read. */
export function stateBadge(session, description = session) {
  const badge = (state, text = state) => h("span", { class: `state ${state}` }, text);
  const { status, roster } = description;
  if (status?.done) return badge("done", status.converged ? "converged" : "done");
  if (mayBeHeldUp(session)) {
    const names = roster && awaited(description);
    if (names) return badge("held", `waiting for ${names}`);
    if (session.round_began_at != null) return badge("held", "waiting");
  }
  if (format.isRunning(session)) return badge("running");
  return badge(format.hasStepped(session) ? "stopped" : "idle");
}
