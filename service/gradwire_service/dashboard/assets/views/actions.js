// What a user can do to a session.

import {
  deleteSession,
  downloadCheckpoint,
  downloadHistory,
  findSession,
  onlySession,
} from "../api.js";
import { button, h, toast } from "../dom.js";
import { ask, closeDialog } from "../forms.js";
import { hasRate } from "../rates.js";
import { changeRate } from "./change-rate.js";
import { downloadButton } from "./download.js";
import { fork } from "./fork.js";

export function actions(id) {
  let session;
  const followers = new Map(); // For each kind of dialog, what its latest wants to be told.
  const opener = (open) => () => followers.set(open, open(session));

  const rateButton = button("Change rate", opener(changeRate));
  const csvButton = downloadButton("CSV", "the history", () => downloadHistory(id));
  const forOwner = [
    rateButton,
    csvButton,
    downloadButton("Checkpoint", "the checkpoint", () => downloadCheckpoint(id)),
    button("Fork", opener(fork)),
    button("Delete", () => remove(session), { class: "risky" }),
  ];
  const offered = onlySession() ? csvButton : forOwner;
  const element = h("div", { class: "actions", hidden: true }, offered);

  /** What the user began for one session must not reach another that has taken its id. */
  function forgetSession() {
    followers.clear();
    closeDialog();
    toast(`${id} was deleted and created again.`);
  }

  async function update(fresh) {
    if (session && session.created_at !== fresh.created_at) forgetSession();
    session = fresh;
    element.hidden = false;
    rateButton.hidden = !hasRate(session);
    for (const follow of followers.values()) await follow(session);
  }

  return { element, update };
}

function remove(session) {
  const { id, created_at } = session;
  const exists = async () => (await findSession(id))?.created_at === created_at;
  const write = {
    name: `The deletion of ${id}`,
    body: id,
    send: () => deleteSession(session),
    outcome: () => `Deleted ${id}.`,
    proceed: () => (location.hash = ""),
    lookUp: async () => `The session ${(await exists()) ? "still exists" : "is gone"}.`,
  };
  ask({
    title: "Delete this session?",
    text: `The parameters, optimizer state and history of ${id} will be gone for good.`,
    verb: "Delete",
    isDangerous: true,
    writeOf: () => write,
  });
}
