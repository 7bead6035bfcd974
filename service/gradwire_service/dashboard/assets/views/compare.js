// Several sessions on the same charts, with the settings in which they differ.

import { isMissing } from "../api.js";
import { swatch } from "../charts/chart.js";
import { chartGrid } from "../charts/grid.js";
import { card, h, sessionLink, setChildren } from "../dom.js";
import * as format from "../format.js";
import { follow } from "../history.js";
import { liveTable } from "../table.js";
import { flatSettings } from "./settings.js";

/** One for each colour of the palette. */
export const MOST_COMPARED = 8;

const NO_POINTS = [];

const figure = (title, text) => ({
  title,
  class: "number",
  cell: ({ session, points }) => (session ? text(session, points) : format.ABSENT),
});

const name = ({ place, id, session }) => [
  swatch(place),
  session ? sessionLink(id) : `${id} (no such session)`,
];

const COLUMNS = [
  { title: "Session", class: "name", cell: name },
  { title: "Optimizer", cell: ({ session }) => session?.optimizer.name ?? format.ABSENT },
  figure("Step", format.step),
  figure("Loss", (session) => format.number(session.loss)),
  figure("Metric", (_, points) => format.number(format.latest(points, "metric"))),
  figure("Set rate", (session) => format.number(session.lr)),
  figure("Steps/s", format.pace),
];

export function compareView(named, signal) {
  const distinct = [...new Set(named.filter(Boolean))];
  const ids = distinct.slice(0, MOST_COMPARED);
  const readers = ids.map((id) => follow(id, signal));

  const table = liveTable("Compared sessions", COLUMNS, (run) => run.id);
  const charts = chartGrid(ids, signal);
  const differences = h("div", { class: "scrolls", tabindex: 0 });
  const body = h(
    "div",
    { class: "stack", hidden: true },
    h("section", { class: "card compared" }, table.element),
    charts.element,
    card("Settings that differ", differences),
  );
  const total = format.plural(distinct.length, "session");
  const extent = ids.length < distinct.length ? `The first ${ids.length} of ${total}` : total;
  const heading = h("div", {}, h("h1", {}, "Compare"), h("p", { class: "muted" }, extent));

  async function load() {
    const found = await Promise.all(readers.map((read) => read().catch(allowMissing)));
    const runs = found.map((run, place) => ({ ...run, place, id: ids[place] }));
    body.hidden = false;
    table.update(runs);
    charts.update(runs.map((run) => run.points));
    setChildren(differences, differencesOf(runs.filter((run) => run.session)));
  }

  return { title: "Compare", element: h("div", { class: "stack" }, heading, body), load };
}

/** One deleted session must not take the others' charts away. */
function allowMissing(error) {
  if (!isMissing(error)) throw error;
  return { session: null, points: NO_POINTS };
}

function differencesOf(runs) {
  const settings = runs.map((run) => flatSettings(run.session));
  const paths = [...new Set(settings.flatMap((map) => [...map.keys()]))];
  const rows = paths
    .map((path) => [path, settings.map((map) => map.get(path) ?? format.ABSENT)])
    .filter(([, values]) => new Set(values).size > 1)
    .map(([path, values]) =>
      h(
        "tr",
        {},
        h("th", { scope: "row" }, path),
        values.map((value) => h("td", {}, value)),
      ),
    );
  if (rows.length === 0) return h("p", { class: "muted" }, "None.");
  const headers = runs.map((run) => h("th", { scope: "col" }, swatch(run.place), run.id));
  const head = h("thead", {}, h("tr", {}, h("th", { scope: "col" }, "Setting"), headers));
  return h("table", { "aria-label": "Settings that differ" }, head, h("tbody", {}, rows));
}
