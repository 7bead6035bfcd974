// Copying a session under a new id.

import { findSession, forkSession, isValidId } from "../api.js";
import * as format from "../format.js";
import { ask, field } from "../forms.js";
import { reword } from "../problems.js";
import { caveats, keepingRate, rateSentence, whyNoRate } from "../rates.js";
import { rateEditor } from "./rate-editor.js";

/** Opens the dialog. Returns a function to call with each later description of the session. */
export function fork(session) {
  const options = { untouched: keepingRate(session), headings: ["This session", "The copy"] };
  const noRate = whyNoRate(session);
  const editor = noRate ? null : rateEditor(session, options);

  function writeOf({ id }) {
    if (!isValidId(id)) {
      throw new Error(
        `“${id}” cannot be an id. Use up to 128 of A to Z, a to z, digits, “.”, “_” and “-”, ` +
          "and start with a letter or digit.",
      );
    }
    const body = { id, ...editor?.changes() };
    return {
      name: `The fork to ${id}`,
      body,
      send: (key) =>
        forkSession(session.id, body, key)
          .catch(editor?.explain)
          .catch(reword("conflict", `A session named ${id} exists already. Choose another id.`)),
      outcome: (copy) =>
        `Forked ${session.id} at step ${format.count(copy.step)}.` +
        (editor ? ` ${rateSentence(copy)}` : ""),
      proceed: () => (location.hash = `session=${id}`),
      lookUp: async () => `${(await findSession(id)) ? "A" : "No"} session named ${id} exists now.`,
    };
  }

  ask({
    title: "Fork this session",
    text: `The copy starts with the same state and history. ${noRate ?? caveats(session)}`,
    fields: [
      field("New id", { name: "id", required: true, value: `${session.id.slice(0, 123)}-fork` }),
      editor?.element,
    ],
    verb: "Fork",
    writeOf,
  });
  return (fresh) => editor?.update(fresh);
}
