// A session's workers, and who they are waiting for.

import { awaited, mayBeHeldUp } from "../activity.js";
import { card, h, setText } from "../dom.js";
import * as format from "../format.js";
import { liveTable } from "../table.js";

const FIRST_SHOWN = 16;
const MODES_WITH_ROUNDS = ["sync", "population"];

const counter = (title, key) => ({
  title,
  class: "number",
  sortKey: (member) => member[key],
  cell: (member) => format.count(member[key]),
});

const COLUMNS = [
  { title: "Worker", class: "name", sortKey: (m) => m.name, cell: (m) => m.name },
  {
    title: "State",
    sortKey: (m) => m.state,
    cell: (m) => h("span", { class: `state ${m.state}` }, m.state),
  },
  counter("Staleness", "staleness"),
  counter("Step", "step"),
  counter("Gradients", "gradients"),
  { title: "Heard", class: "activity", cell: (m) => format.ago(m.heard_at) },
];

export function workersCard() {
  const summary = h("p", { class: "muted" });
  const waiting = h("p", { class: "round" });
  const table = liveTable("Workers", COLUMNS, (member) => member.name, FIRST_SHOWN);
  const element = card("Workers", summary, waiting, table.element);
  element.classList.add("workers");

  function update(session) {
    const { workers, roster } = session;
    element.hidden = !roster;
    if (!roster) return;
    const { members, unseen } = roster;
    const facts =
      workers.mode === "population"
        ? [`${format.count(workers.count)} a round`, format.plural(members.length, "recent worker")]
        : [`${format.count(members.length)} seen`, unseen && `${unseen} yet to call`];
    setText(summary, [`${workers.mode} mode`, ...facts].filter(Boolean).join(" · "));
    const names = awaited(session);
    setText(waiting, names ? `Waiting for ${names}` : roundNote(session));
    waiting.classList.toggle("open", Boolean(names));
    table.element.hidden = members.length === 0;
    const rows = members.map((member) => ({ ...member, state: stateOf(member, session) }));
    table.update(rows.sort((a, b) => a.name.localeCompare(b.name, "en", { numeric: true })));
  }

  return { element, update };
}

/** The line stays while no round is open, so that the table does not jump. */
function roundNote({ mode, round_began_at: began }) {
  if (!MODES_WITH_ROUNDS.includes(mode)) return "";
  return began == null ? "No round is open" : "A round is open";
}

/** The service calls a worker active until its timeout, even if it died at once. */
function stateOf({ name, state, staleness, heard_at: heardAt }, session) {
  if (state !== "active") return state;
  if (mayBeHeldUp(session) && session.roster.waiting_for.includes(name)) return "awaited";
  if (!format.isRunning(session)) return "idle";
  // The run takes this many steps for each of this worker's.
  const steps = (staleness ?? 0) + 1;
  return format.isRecent(heardAt, session.steps_per_second / steps) ? "active" : "quiet";
}
