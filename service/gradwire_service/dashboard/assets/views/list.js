// Every session, with a way to pick some for comparison.

import { listSessions } from "../api.js";
import { button, h, sessionLink, setText } from "../dom.js";
import * as format from "../format.js";
import { pollNow } from "../poll.js";
import { liveTable } from "../table.js";
import { MOST_COMPARED } from "./compare.js";
import { welcome } from "./welcome.js";

const PAGES_AT_A_TIME = 5;

// Outside the view, so that the choice is still there on coming back from a comparison.
const chosen = new Set();

const COLUMNS = [
  { title: "Session", class: "name", sortKey: (s) => s.id, cell: (s) => sessionLink(s.id) },
  {
    title: "Optimizer",
    class: "optimizer",
    sortKey: (s) => s.optimizer,
    cell: (s) => [s.optimizer, s.mode && h("span", { class: "tag" }, s.mode)],
  },
  figure(
    "Parameters",
    (s) => s.parameters,
    (s) => format.size(s.parameters),
  ),
  figure(
    "Step",
    (s) => s.step,
    (s) => format.count(s.step),
  ),
  figure(
    "Loss",
    (s) => s.loss,
    (s) => format.number(s.loss),
  ),
  figure("Steps/s", (s) => (format.isRunning(s) ? s.steps_per_second : null), format.pace),
  {
    title: "Last activity",
    class: "activity",
    sortKey: (s) => -s.updated_at,
    cell: (s) =>
      format.isRunning(s)
        ? h("span", { class: "state running" }, "running")
        : format.ago(s.updated_at),
  },
];

/** A column of numbers. On a phone, rows become cards, and each number shows its label. */
function figure(title, sortKey, text) {
  const cell = (session) => h("span", { "data-label": title }, text(session));
  return { title, class: "number", sortKey, cell };
}

export function listView(signal) {
  let sessions = [];
  let pages = PAGES_AT_A_TIME;

  const chooser = { title: h("span", { class: "unseen" }, "Compare"), class: "choice", cell: box };
  const table = liveTable("Sessions", [chooser, ...COLUMNS], (session) => session.id);
  const summary = h("p", { class: "muted" });
  const filter = h("input", { type: "search", placeholder: "Filter", "aria-label": "Filter" });
  const compare = button("Compare", () => (location.hash = `compare=${[...chosen]}`));
  const more = button("Load more", loadMore, { hidden: true });
  const noMatch = h("p", { class: "muted" }, "No session matches.");
  const tools = h("div", { class: "actions", hidden: true }, filter, compare);
  const listing = h("section", { class: "card sessions", hidden: true }, table.element, noMatch);
  const empty = Object.assign(welcome(), { hidden: true });
  const heading = h(
    "div",
    { class: "heading" },
    h("div", {}, h("h1", {}, "Sessions"), summary),
    tools,
  );
  filter.addEventListener("input", draw);

  function box({ id }) {
    function onchange({ target }) {
      if (target.checked) chosen.add(id);
      else chosen.delete(id);
      drawCompare();
    }
    const input = h("input", { type: "checkbox", "aria-label": `Compare ${id}`, onchange });
    return Object.assign(input, { checked: chosen.has(id) });
  }

  function loadMore() {
    pages += PAGES_AT_A_TIME;
    pollNow();
  }

  function drawCompare() {
    const isReady = chosen.size >= 2 && chosen.size <= MOST_COMPARED;
    const label = isReady ? `Compare ${chosen.size}` : `Tick 2 to ${MOST_COMPARED} to compare`;
    Object.assign(compare, { disabled: !isReady, className: isReady ? "primary" : "" });
    setText(compare, label);
  }

  function draw() {
    const wanted = filter.value.trim().toLowerCase();
    const shown = sessions.filter((s) => `${s.id} ${s.optimizer}`.toLowerCase().includes(wanted));
    table.update(shown);
    noMatch.hidden = shown.length > 0;
    empty.hidden = sessions.length > 0;
    listing.hidden = tools.hidden = !empty.hidden;
    drawCompare();
  }

  async function load() {
    const found = await listSessions(pages, signal);
    sessions = found.sessions.sort((a, b) => b.created_at - a.created_at);
    for (const id of chosen) if (!sessions.some((s) => s.id === id)) chosen.delete(id);
    const total = format.plural(sessions.length, "session");
    const running = `${sessions.filter(format.isRunning).length} running`;
    const extent = found.hasMore ? `The first ${total} by id` : total;
    setText(summary, sessions.length ? `${extent} · ${running}` : "");
    more.hidden = !found.hasMore;
    draw();
  }

  return {
    title: "Sessions",
    element: h("div", { class: "stack" }, heading, listing, more, empty),
    load,
  };
}
