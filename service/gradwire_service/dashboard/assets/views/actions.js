// What a user can do to a session.

import { changeSession, deleteSession, downloadCheckpoint, forkSession } from "../api.js";
import { button, h, toast } from "../dom.js";
import { ask, field } from "../forms.js";
import { pollNow } from "../poll.js";

/** `current()` gives the session as last seen. */
export function actions(current) {
  return h(
    "div",
    { class: "actions" },
    button("Change rate", () => changeRate(current())),
    button("Checkpoint", ({ target }) => download(current(), target), { title: "Download" }),
    button("Fork", () => fork(current())),
    button("Delete", () => remove(current()), { class: "risky" }),
  );
}

function rateField({ optimizer }) {
  const input = { name: "lr", type: "number", step: "any", required: true, value: optimizer.lr };
  return field("Learning rate", input);
}

function rateCaveats({ schedule, groups }) {
  const caveats = [];
  if (schedule.name === "piecewise") {
    caveats.push("The piecewise schedule lists rates of its own, which take this one's place.");
  } else if (schedule.name !== "constant") {
    caveats.push(`The ${schedule.name} schedule scales this rate.`);
  }
  if (groups.some((group) => group.lr != null || group.name)) {
    caveats.push("Groups with their own rate or optimizer keep it.");
  }
  return caveats.join(" ");
}

function changeRate(session) {
  ask({
    title: "Change the learning rate",
    text: `It applies from the next step, unless the caller sends its own. ${rateCaveats(session)}`,
    fields: [rateField(session)],
    verb: "Apply",
    async submit({ lr }) {
      await changeSession(session.id, { optimizer: { lr: Number(lr) } });
      toast(`The learning rate is set to ${Number(lr)}.`);
      pollNow();
    },
  });
}

function fork(session) {
  ask({
    title: "Fork this session",
    text: `The copy starts with the same state and history. ${rateCaveats(session)}`,
    fields: [
      field("New id", { name: "id", required: true, value: `${session.id.slice(0, 123)}-fork` }),
      rateField(session),
    ],
    verb: "Fork",
    async submit({ id, lr }) {
      // Setting the rate clears a schedule's cuts, so an unchanged one is not sent.
      const changes = Number(lr) === session.optimizer.lr ? {} : { optimizer: { lr: Number(lr) } };
      const copy = await forkSession(session.id, { id, ...changes });
      toast(`Forked ${session.id} at step ${copy.step}.`);
      location.hash = `session=${copy.id}`;
    },
  });
}

function remove({ id }) {
  ask({
    title: "Delete this session?",
    text: `The parameters, optimizer state and history of ${id} will be gone for good.`,
    verb: "Delete",
    isDangerous: true,
    async submit() {
      await deleteSession(id);
      toast(`Deleted ${id}.`);
      location.hash = "";
    },
  });
}

async function download({ id }, trigger) {
  if (trigger.ariaBusy) return;
  trigger.ariaBusy = "true";
  toast("Downloading the checkpoint…");
  try {
    toast(`Downloaded ${await downloadCheckpoint(id)}.`);
  } catch (error) {
    toast(`The download failed. ${error.message}`);
  } finally {
    trigger.ariaBusy = null;
  }
}
