// Changing a session's learning rate, and checking that the next step really used it.

import { changeSession, findSession, readSession } from "../api.js";
import { toast } from "../dom.js";
import * as format from "../format.js";
import { ask } from "../forms.js";
import { readRange } from "../history.js";
import { notify } from "../notices.js";
import { caveats, isScheduled, rateSentence } from "../rates.js";
import { rateEditor } from "./rate-editor.js";

/** Opens the dialog. Returns a function to call with each later description of the session. */
export function changeRate(session) {
  const { id } = session;
  const editor = rateEditor(session, { untouched: null, headings: ["Now", "After"] });
  let unchecked = null;

  function writeOf() {
    const body = editor.changes();
    if (!body) return void toast("Nothing was changed.");
    return {
      name: `The change to ${id}'s rate`,
      body,
      async send(key, isResend) {
        unchecked = await changeSession(id, body, key).catch(editor.explain);
        // A resend's reply has the rate of its first arrival, which may have changed since.
        if (isResend) unchecked = await readSession(id);
        return unchecked;
      },
      outcome: rateSentence,
      async lookUp() {
        const found = await findSession(id);
        return found ? rateSentence(found) : "The session no longer exists.";
      },
    };
  }

  ask({
    title: "Change the learning rate",
    text: caveats(session) || "It applies from the next step, unless the script sets its own.",
    fields: [editor.element],
    verb: "Apply",
    writeOf,
  });

  return async (fresh) => {
    editor.update(fresh);
    const changed = unchecked;
    if (!changed || fresh.updates <= changed.updates) return;
    const isChecked = await checkRate(changed, fresh);
    if (isChecked && unchecked === changed) unchecked = null;
  };
}

const stepsUndone = (session) => session.step - session.history_step;

/**
 * A script's scheduler can undo the change, and the service learns so only from later steps. Says
 * so if it has, and resolves to whether there is nothing left to check.
 */
async function checkRate(changed, session) {
  if (stepsUndone(session) !== stepsUndone(changed)) return true; // A resume went back past it.
  // A scheduler that holds the rate level lets one update through before it overwrites the change.
  const count = isScheduled(changed) ? 1 : 2;
  const first = changed.history_step + 1;
  const { points } = await readRange(session.id, [first, first + count * session.accumulate], 1000);
  const updates = points.filter((point) => point.lr != null && !point.stretch).slice(0, count);
  const wanted = format.number(changed.lr);
  const other = updates.find((update) => format.number(update.lr) !== wanted);
  if (!other) return session.updates >= changed.updates + count;
  notify(
    `Step ${format.count(other.step)} of ${session.id} used the rate ${format.number(other.lr)}, ` +
      `not ${wanted}. Something else has set it, such as the script's scheduler.`,
  );
  return true;
}
