// A session's workers, and who they are waiting for.

import { card, h, setText } from "../dom.js";
import * as format from "../format.js";
import { liveTable } from "../table.js";

const MOST_NAMED = 8;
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
  const table = liveTable("Workers", COLUMNS, (member) => member.name);
  const element = card("Workers", summary, waiting, table.element);
  element.classList.add("workers");

  function update({ workers, roster }) {
    element.hidden = !roster;
    if (!roster) return;
    const { members, unseen } = roster;
    const facts =
      workers.mode === "population"
        ? [`${format.count(workers.count)} a round`, `the latest ${format.count(members.length)}`]
        : [`${format.count(members.length)} seen`, unseen && `${unseen} yet to call`];
    setText(summary, [`${workers.mode} mode`, ...facts].filter(Boolean).join(" · "));
    const names = awaited(roster);
    const status = names.length ? `Waiting for ${new Intl.ListFormat("en").format(names)}` : "";
    // The line stays while no round is open, so that the table does not jump.
    setText(waiting, status || (MODES_WITH_ROUNDS.includes(workers.mode) ? "No round is open" : ""));
    waiting.classList.toggle("open", names.length > 0);
    table.element.hidden = members.length === 0;
    table.update(members.toSorted((a, b) => a.name.localeCompare(b.name, "en", { numeric: true })));
  }

  return { element, update };
}

export const isHeld = ({ members }) => members.some((m) => ["waiting", "ahead"].includes(m.state));

function awaited(roster) {
  const { waiting_for: names, unseen } = roster;
  return [
    ...names.slice(0, MOST_NAMED),
    names.length > MOST_NAMED && `${names.length - MOST_NAMED} more`,
    isHeld(roster) && unseen && `${format.plural(unseen, "worker")} not yet seen`,
  ].filter(Boolean);
}
