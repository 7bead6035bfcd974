// One session: its figures, charts, workers and settings.

import { chartGrid } from "../charts/grid.js";
import { h, setChildren, setText } from "../dom.js";
import * as format from "../format.js";
import { follow } from "../history.js";
import { actions } from "./actions.js";
import { settingsCard, tensorsCard } from "./settings.js";
import { isHeld, workersCard } from "./workers.js";

const FIGURES = {
  Step: format.step,
  Loss: (session) => format.number(session.loss),
  Metric: (_, points) => format.number(format.latest(points, "metric")),
  "Set rate": (session) => format.number(session.lr),
  "Steps/s": format.pace,
  Parameters: (session) => format.size(session.parameters),
};

export function sessionView(id, signal) {
  const read = follow(id, signal);
  let current;

  const summary = h("p", { class: "facts muted" });
  const tools = Object.assign(
    actions(() => current),
    { hidden: true },
  );
  const figures = Object.entries(FIGURES).map(([label, text]) => ({ label, text, value: h("dd") }));
  const charts = chartGrid([id], signal);
  const [workers, settings, tensors] = [workersCard(), settingsCard(), tensorsCard()];
  const body = h(
    "div",
    { class: "stack", hidden: true },
    h(
      "dl",
      { class: "card figures" },
      figures.map(({ label, value }) => h("div", {}, h("dt", {}, label), value)),
    ),
    charts.element,
    workers.element,
    h("div", { class: "pair" }, settings.element, tensors.element),
  );
  const heading = h("div", { class: "heading" }, h("div", {}, h("h1", {}, id), summary), tools);

  async function load() {
    const { session, points } = await read();
    current = session;
    body.hidden = tools.hidden = false;
    setChildren(summary, describe(session));
    for (const { text, value } of figures) setText(value, text(session, points));
    charts.update([points]);
    for (const part of [workers, settings, tensors]) part.update(session);
  }

  return { title: id, element: h("div", { class: "stack" }, heading, body), load };
}

function describe(session) {
  const atRest = session.roster && isHeld(session.roster) ? "waiting" : "idle";
  const { done, reason } = session.status ?? {};
  const state = done ? "done" : format.isRunning(session) ? "running" : atRest;
  const facts = [
    session.optimizer.name,
    `${session.schedule.name} schedule`,
    `changed ${format.ago(session.updated_at)}`,
    ...(done ? [reason] : []),
  ];
  return [
    h("span", { class: `state ${state}` }, state),
    ...facts.map((fact) => h("span", {}, fact)),
  ];
}
