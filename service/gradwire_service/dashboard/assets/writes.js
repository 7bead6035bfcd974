// Sends a dialog's change to the service, and tells the user what came of it, however late.
//
// A write is an object with these members:
//   name                 what to call it, such as "The fork"
//   body                 what it asks for; the same body again is a resend, and acts once
//   send(key, isResend)  makes the request, with this idempotency key
//   outcome(reply)       a sentence on what it did
//   proceed(reply)       optional: what to do next, if the user has waited for the reply
//   lookUp()             resolves to a sentence on how things stand, for when no reply came

import { toast } from "./dom.js";
import { notify } from "./notices.js";
import { pollNow } from "./poll.js";

const PATIENCE_MS = 10_000;
const LOOK_UP_PAUSE_MS = 2000;
const DOUBT = "It may still go through. If you send it again, it will act only once.";

const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** `crypto.randomUUID` is missing from a page that came over plain HTTP. */
const newKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

/** Makes a function that sends writes for `dialog`, and passes their failures to `say`. */
export function writer(dialog) {
  let inDoubt = null; // The latest attempt, until the service has answered it.

  function handOver() {
    if (inDoubt) followUp(inDoubt);
    inDoubt = null;
  }

  async function hear(attempt, say) {
    const { write } = attempt;
    const [{ value: reply, reason: error }] = await Promise.allSettled([attempt.reply]);
    if (inDoubt !== attempt) return;
    if (!error || error.isRefusal) inDoubt = null;
    if (error) return say(error.isRefusal ? error.message : `${error.message} ${DOUBT}`);
    dialog.close();
    toast(write.outcome(reply));
    write.proceed?.(reply);
    pollNow();
  }

  dialog.addEventListener("close", handOver);

  return async (write, say) => {
    if (JSON.stringify(write.body) !== JSON.stringify(inDoubt?.write.body)) handOver();
    const key = inDoubt?.key ?? newKey();
    // The request outlives the timeout. Aborting would not take it back, only lose its reply.
    inDoubt = { write, key, reply: write.send(key, Boolean(inDoubt)) };
    const isOverdue = await Promise.race([
      hear(inDoubt, say).then(() => false),
      pause(PATIENCE_MS).then(() => true),
    ]);
    if (isOverdue) say(`The request timed out. ${DOUBT}`);
  };
}

async function followUp({ write, reply }) {
  const say = notify(`${write.name} was already sent, and may still go through.`);
  try {
    say(`${write.name} went through. ${write.outcome(await reply)}`);
  } catch (error) {
    if (error.isRefusal) say(`${write.name} did not go through. ${error.message}`);
    else say(`${write.name} got no reply. ${await onceAnswered(write.lookUp)}`);
  }
  pollNow();
}

async function onceAnswered(lookUp) {
  for (;;) {
    try {
      return await lookUp();
    } catch (error) {
      if (error.isRefusal) return error.message;
      await pause(LOOK_UP_PAUSE_MS);
    }
  }
}
