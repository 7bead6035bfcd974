// Changing a session's learning rate, and checking that the next step really used it.

import { changeSession, findSession, pathOf, read } from "../api.js";
import { toast } from "../dom.js";
import * as format from "../format.js";
import { ask } from "../forms.js";
import { readRange } from "../history.js";
import { notify } from "../notices.js";
import { caveats, rateSentence } from "../rates.js";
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
        if (isResend) unchecked = await read(pathOf(id));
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
    if (unchecked && fresh.updates > unchecked.updates) {
      const changed = unchecked;
      unchecked = null;
      await reportOtherRate(changed, fresh);
    }
  };
}

/** A script's scheduler can undo the change, and the service learns so only from the next step. */
async function reportOtherRate(changed, session) {
  const first = Math.max(changed.step + 1 + session.history_step - session.step, 0);
  const { points } = await readRange(session.id, [first, first + session.accumulate], 1000);
  const update = points.find((point) => point.lr != null);
  if (!update || update.stretch) return;
  const [used, wanted] = [update.lr, changed.lr].map((rate) => format.number(rate));
  if (used === wanted) return;
  notify(
    `Step ${format.count(update.step)} of ${session.id} used the rate ${used}, not ${wanted}. ` +
      "The script or the schedule chose another.",
  );
}
