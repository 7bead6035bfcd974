// Several sessions on the same charts, with the settings in which they differ.

import { isMissing } from "../api.js";
import { chartGrid } from "../charts/grid.js";
import { card, h, setChildren } from "../dom.js";
import * as format from "../format.js";
import { follow } from "../history.js";
import { comparedTable } from "./compared.js";
import { differencesOf } from "./differences.js";

/** One for each colour of the palette. */
export const MOST_COMPARED = 8;

const NO_POINTS = [];

export function compareView(named, signal) {
  const distinct = [...new Set(named.map((id) => id.trim()).filter(Boolean))];
  const ids = distinct.slice(0, MOST_COMPARED);
  const readers = ids.map((id) => follow(id, signal));

  const table = comparedTable();
  const charts = chartGrid(ids, signal);
  const differences = h("div", { class: "differences scrolls", tabindex: 0 });
  const body = h(
    "div",
    { class: "stack", hidden: true },
    h("section", { class: "card comparison" }, table.element),
    charts.element,
    card("Settings that differ", differences),
  );
  const total = format.plural(distinct.length, "session");
  const extent = ids.length < distinct.length ? `The first ${ids.length} of ${total}` : total;
  const heading = h("div", {}, h("h1", {}, "Compare"), h("p", { class: "muted" }, extent));

  async function load() {
    const found = await Promise.all(readers.map((read) => read().catch(allowMissing)));
    const runs = found.map((run, place) => ({ ...run, place, id: ids[place] }));
    const existing = runs.filter((run) => run.session);
    body.hidden = false;
    table.update(runs);
    charts.element.hidden = existing.length === 0;
    charts.update(
      runs.map((run) => run.points),
      runs.map((run) => run.session),
    );
    setChildren(differences, differencesOf(existing));
  }

  return { title: "Compare", element: h("div", { class: "stack" }, heading, body), load };
}

/** One deleted session must not take the others' charts away. It is asked for again each time. */
function allowMissing(error) {
  if (!isMissing(error)) throw error;
  return { session: null, points: NO_POINTS };
}
