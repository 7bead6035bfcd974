// What a session's learning rate is, and what stands between a new one and the next step.

import * as format from "./format.js";

const SCHEDULES_THAT_END = ["cosine", "linear", "wsd", "cyclic", "one_cycle"];
const SCHEDULES_OF_ANY_STEP = ["constant", "plateau", "hunt"];

const SCHEDULE_NOTES = {
  constant: "",
  piecewise: "The piecewise schedule lists the rate of every step, and takes no other.",
  plateau: "A new rate makes the plateau schedule forget its cuts and its best value.",
  hunt: "A new rate starts the hunt again.",
};

export const someGroupHasOwnRate = ({ groups }) =>
  groups.some((group) => group.lr != null || group.name != null || group.average);

/** Why the session's rate plays no part in its steps, or null if it does. */
export function whyNoRate(session) {
  if (!session.takes_lr) return "Its solver chooses its own steps, so it has no rate.";
  if (session.lr_is_unused) return "Every tensor is in a group with its own rate.";
  return null;
}

export const hasRate = (session) => whyNoRate(session) == null;

/** A new rate clears `done`, but a run that has used up its steps then ends again at once. */
export const isOver = ({ status, stop }) =>
  Boolean(stop && status && (status.done || status.steps >= (stop.max_steps ?? Infinity)));

/** Whether the latest step brought a rate of its own, which overrides the session's. */
export const isOverridden = (session) => session.caller_lr != null;

/** The rate of the next step or, if the script chooses that, of the latest. */
export const rateInUse = (session) => session.caller_lr ?? session.lr;

const sizesItsOwnSteps = ({ optimizer, updates }) => optimizer.name === "rprop" && updates > 0;
const isWarmingUp = ({ schedule, updates }) => updates < schedule.warmup_steps;
const hasEnded = ({ schedule, updates }) =>
  SCHEDULES_THAT_END.includes(schedule.name) && updates >= (schedule.total_steps ?? Infinity);

export const isScheduled = (session) =>
  session.schedule.name !== "constant" || isWarmingUp(session);

/** Changes that give a copy this session's rate, even if the session's changes meanwhile. */
export function keepingRate(session) {
  const { schedule, optimizer } = session;
  const isLevel = SCHEDULES_OF_ANY_STEP.includes(schedule.name) && !isWarmingUp(session);
  // A rate that moves with the step is kept as a curve, or a later start would stretch all of it.
  return isLevel ? { next_lr: rateInUse(session) } : { schedule, optimizer: { lr: optimizer.lr } };
}

function scheduleNote(session) {
  const { name } = session.schedule;
  if (hasEnded(session)) {
    return `The ${name} schedule has ended, so the rate stays at ${format.number(session.lr)}.`;
  }
  return SCHEDULE_NOTES[name] ?? `The ${name} schedule goes on from this rate.`;
}

/** What a user should know before choosing a rate. */
export function caveats(session) {
  const notes = [
    isOver(session) &&
      "The run has ended, and takes no more steps while its stop rule is met. " +
        "A new rate does not give it more than max_steps.",
    isOverridden(session) &&
      "The script sends a rate with its steps, which overrides the session's own. " +
        "PyTorch's adapter hands it a new rate after one more step, " +
        "and its scheduler may then go on from that or overwrite it.",
    sizesItsOwnSteps(session) && "Rprop takes only its first step size from the rate.",
    scheduleNote(session),
    isWarmingUp(session) && "The warm-up is not over.",
    someGroupHasOwnRate(session) && "Groups with their own rate or optimizer do not take this one.",
  ];
  return notes.filter(Boolean).join(" ");
}

/** Why the service found no way to give the next step a rate. */
export function obstacle(session, replacesSchedule) {
  if (replacesSchedule || !isScheduled(session)) return "The optimizer does not take this rate.";
  const { name } = session.schedule;
  const cause = hasEnded(session) ? "has ended" : "cannot give this rate at the next step";
  return `The ${name} schedule ${cause}. To use this rate, replace the schedule with it.`;
}

export function rateSentence(session) {
  if (session.lr == null) return "The schedule gives no rate for the next step.";
  const rate = format.number(session.lr);
  if (isOver(session)) return `The rate is ${rate}, but the run has ended.`;
  if (sizesItsOwnSteps(session)) return `The rate is ${rate}, but Rprop keeps its step sizes.`;
  return isOverridden(session)
    ? `The session's own rate is ${rate}, but a rate that the script sends overrides it.`
    : `The next step's rate is ${rate}.`;
}
