// The settings in which compared sessions differ.

import { swatch } from "../charts/readout.js";
import { h } from "../dom.js";
import * as format from "../format.js";
import { flatSettings } from "./settings.js";

/** Each run is `{ id, place, session }`. */
export function differencesOf(runs) {
  if (runs.length < 2) return h("p", { class: "muted" }, "It takes two sessions to differ.");
  const settings = runs.map((run) => flatSettings(run.session));
  const paths = [...new Set(settings.flatMap((map) => [...map.keys()]))];
  const kindOf = (path) => path.split(".")[0];
  const rows = [...Map.groupBy(paths, kindOf).values()]
    .flat()
    .map((path) => [path, settings.map((map) => map.get(path) ?? format.ABSENT)])
    .filter(([, values]) => new Set(values).size > 1)
    .map(([path, values]) => {
      const cells = values.map((value, i) => cell(runs[i], value));
      return h("tr", {}, h("th", { scope: "row" }, path), cells);
    });
  if (rows.length === 0) return h("p", { class: "muted" }, "None.");
  const headers = runs.map((run) => h("th", { scope: "col" }, swatch(run.place), run.id));
  const head = h("thead", {}, h("tr", {}, h("th", { scope: "col" }, "Setting"), headers));
  return h("table", { "aria-label": "Settings that differ" }, head, h("tbody", {}, rows));
}

/** A phone has no room for columns, so there each value says whose it is. */
const cell = ({ id, place }, value) =>
  h("td", {}, h("span", { class: "whose", "data-id": id }, swatch(place)), h("span", {}, value));
