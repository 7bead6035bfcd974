// The table of compared sessions: their tags, their latest figures, and their histories as CSV.

import { downloadHistory } from "../api.js";
import { metricKeys, metricTitle } from "../charts/quantities.js";
import { swatch } from "../charts/readout.js";
import { h, sessionLink } from "../dom.js";
import * as format from "../format.js";
import { latestValues, metricName } from "../history.js";
import { hasRate, isOver, isOverridden, rateInUse } from "../rates.js";
import { liveTable } from "../table.js";
import { downloadButton } from "./download.js";
import { tagChips } from "./tags.js";

const figure = (title, content, kind = "number") => ({
  title,
  class: kind,
  cell: (run) => (run.session ? h("div", { "data-label": title }, content(run)) : ""),
});

const COLUMNS = [
  { title: "Session", class: "name", cell: name },
  figure("Optimizer", ({ session }) => session.optimizer.name, "text"),
  figure("Step", ({ session }) => format.step(session)),
  figure("Loss", loss),
  figure("Metric", metric),
  figure("Rate", rate),
  figure("Steps/s", ({ session }) => format.pace(session)),
  { title: "History", class: "download", cell: ({ session }) => session && csvButton(session) },
];

/** `update` takes runs as `{ id, place, session, points }`. A missing one's session is null. */
export function comparedTable() {
  const table = liveTable("Compared sessions", COLUMNS, (run) => run.id);

  function update(runs) {
    const latest = runs.map((run) => latestValues(run.points));
    const sessions = runs.map((run) => run.session).filter(Boolean);
    // One metric for all, or the column would compare unlike things.
    const sent = latest.flatMap(Object.keys);
    const metricKey = metricKeys(sent, sessions).find((key) => sent.includes(key));
    table.update(runs.map((run, i) => ({ ...run, metricKey, latestMetric: latest[i][metricKey] })));
  }

  return { element: table.element, update };
}

function name({ place, id, session }) {
  if (!session) return [swatch(place), `${id} (no such session)`];
  return [swatch(place), sessionLink(id), tagChips(session)];
}

const withNote = (text, note) => [text, " ", h("small", { class: "muted" }, note)];

function loss({ session }) {
  const { text, note } = format.loss(session);
  return withNote(text, note);
}

function metric({ metricKey, latestMetric }) {
  if (!latestMetric) return format.ABSENT;
  const which = metricName(metricKey) == null ? "" : `${metricTitle(metricKey)} `;
  return withNote(format.reading(latestMetric), which + format.atStep(latestMetric.step));
}

function rate({ session }) {
  if (!hasRate(session) || isOver(session)) return format.ABSENT;
  const note = isOverridden(session) ? "from the script" : "at the next step";
  return withNote(format.number(rateInUse(session)), note);
}

function csvButton({ id }) {
  const label = { "aria-label": `Download ${id} as CSV` };
  return downloadButton("CSV", "the history", () => downloadHistory(id), label);
}
