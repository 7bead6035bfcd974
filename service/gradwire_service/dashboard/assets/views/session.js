// One session: its figures, charts, workers and settings.

import { stateBadge } from "../activity.js";
import { isMissing } from "../api.js";
import { chartGrid } from "../charts/grid.js";
import { h, setChildren } from "../dom.js";
import * as format from "../format.js";
import { closeDialog } from "../forms.js";
import { follow } from "../history.js";
import { actions } from "./actions.js";
import { figureCards } from "./figures.js";
import { missingCard } from "./messages.js";
import { settingsCard, tensorsCard } from "./settings.js";
import { tagChips } from "./tags.js";
import { workersCard } from "./workers.js";

export function sessionView(id, signal) {
  const read = follow(id, signal);

  const summary = h("p", { class: "facts muted" });
  const tags = h("div");
  const tools = actions(id);
  const figures = figureCards();
  const charts = chartGrid([id], signal);
  const [workers, settings, tensors] = [workersCard(), settingsCard(), tensorsCard()];
  const title = h("div", {}, h("h1", {}, id), summary, tags);
  const body = h(
    "div",
    { class: "stack", hidden: true },
    figures.own,
    charts.element,
    figures.metrics,
    workers.element,
    h("div", { class: "pair" }, settings.element, tensors.element),
  );
  const heading = h("div", { class: "heading" }, title, tools.element);
  const found = h("div", { class: "stack" }, heading, body);
  const missing = missingCard(id);
  const element = h("div", {}, found);

  function show(part) {
    if (part.parentNode === element) return;
    closeDialog();
    element.replaceChildren(part);
  }

  async function draw({ session, points }) {
    show(found);
    body.hidden = false;
    setChildren(summary, describe(session));
    setChildren(tags, tagChips(session));
    figures.update(session, points);
    charts.update([points], [session]);
    for (const part of [workers, settings, tensors]) part.update(session);
    await tools.update(session);
  }

  /** It goes on asking, since a script may be about to create the session. */
  function allowMissing(error) {
    if (!isMissing(error)) throw error;
    show(missing);
  }

  return { title: id, element, load: () => read().then(draw, allowMissing) };
}

function describe(session) {
  const silent = session.roster?.members.filter((member) => member.state === "silent").length;
  const facts = [
    silent && format.isRunning(session) && `${format.plural(silent, "worker")} silent`,
    session.optimizer.name,
    session.takes_lr && `${session.schedule.name} schedule`,
    format.lastActivity(session),
    session.status?.reason,
  ];
  return [stateBadge(session), ...facts.filter(Boolean).map((fact) => h("span", {}, fact))];
}
