// Every session, with a way to pick some for comparison.

import { mayBeHeldUp, stateBadge } from "../activity.js";
import { listSessions } from "../api.js";
import { button, h, sessionLink, setText } from "../dom.js";
import * as format from "../format.js";
import { pollNow } from "../poll.js";
import { liveTable } from "../table.js";
import { MOST_COMPARED } from "./compare.js";
import { heldUpSessions } from "./held-up.js";
import { tagChips } from "./tags.js";
import { welcome } from "./welcome.js";

const LONGEST_FILTER = 200;

// Outside the view, so that the choice is still there on coming back from a comparison.
const chosen = new Set();

export const forgetTicks = () => chosen.clear();

const COLUMNS = [
  {
    title: "Session",
    class: "name",
    sortKey: (s) => s.id,
    cell: (s) => [sessionLink(s.id), tagChips(s)],
  },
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
  figure("Loss", (s) => format.loss(s).value, loss),
  figure("Steps/s", (s) => (format.isRunning(s) ? s.steps_per_second : null), format.pace),
  {
    title: "State",
    class: "activity",
    sortKey: (s) => -(s.stepped_at ?? s.updated_at),
    cell: (s) => [stateBadge(s, s.description), h("small", {}, format.lastActivity(s))],
  },
];

/** The note is left out where the row's own step says the same. */
function loss(session) {
  const { text, note } = format.loss(session);
  const isPlain = !session.last_loss || note === format.atStep(session.step);
  return [text, !isPlain && h("small", {}, note)];
}

/** A column of numbers. On a phone, rows become cards, and each number shows its label. */
function figure(title, sortKey, text) {
  const cell = (session) => h("span", { "data-label": title }, text(session));
  return { title, class: "number", sortKey, cell };
}

export function listView(firstFilter, signal) {
  const heldUp = heldUpSessions(signal);
  let pages = 1;

  const chooser = { title: h("span", { class: "unseen" }, "Compare"), class: "choice", cell: box };
  const table = liveTable("Sessions", [chooser, ...COLUMNS], (session) => session.id);
  const summary = h("p", { class: "muted" });
  const filter = h("input", {
    type: "search",
    placeholder: "Filter",
    "aria-label": "Filter",
    maxlength: LONGEST_FILTER,
    value: firstFilter.slice(0, LONGEST_FILTER),
    oninput: refilter,
  });
  const untick = button("Clear ticks", clearTicks);
  const compare = button("Compare", () => (location.hash = `compare=${[...chosen]}`));
  const more = button("Load more", loadMore, { hidden: true });
  const noMatch = h("p", { class: "muted" }, "No session matches.");
  const tools = h("div", { class: "actions", hidden: true }, filter, untick, compare);
  const listing = h("section", { class: "card sessions", hidden: true }, table.element, noMatch);
  const empty = Object.assign(welcome(), { hidden: true });
  const heading = h(
    "div",
    { class: "heading" },
    h("div", {}, h("h1", {}, "Sessions"), summary),
    tools,
  );

  function box({ id }) {
    function onchange({ target }) {
      if (target.checked) chosen.add(id);
      else chosen.delete(id);
      drawCompare();
    }
    const input = h("input", { type: "checkbox", "aria-label": `Compare ${id}`, onchange });
    return Object.assign(input, { checked: chosen.has(id) });
  }

  function clearTicks() {
    forgetTicks();
    for (const input of listing.querySelectorAll(":checked")) input.checked = false;
    drawCompare();
  }

  function loadMore() {
    pages += 1;
    pollNow();
  }

  /** The address holds the filter, so that Back and a reload keep it. */
  function refilter() {
    const address = filter.value ? new URLSearchParams({ filter: filter.value }) : "";
    history.replaceState(null, "", `#${address}`);
    pages = 1;
    pollNow();
  }

  function drawCompare() {
    const isReady = chosen.size >= 2 && chosen.size <= MOST_COMPARED;
    const label = isReady ? `Compare ${chosen.size}` : `Tick 2 to ${MOST_COMPARED} to compare`;
    Object.assign(compare, { disabled: !isReady, className: isReady ? "primary" : "" });
    setText(compare, label);
    untick.disabled = chosen.size === 0;
  }

  function draw({ sessions, hasMore }, search) {
    // Only the whole list can show that a ticked session is gone.
    if (!search && !hasMore) {
      for (const id of chosen) if (!sessions.some((s) => s.id === id)) chosen.delete(id);
    }
    const rows = sessions.map((s) => ({ ...s, description: heldUp.descriptionOf(s) }));
    table.update(rows.sort((a, b) => b.created_at - a.created_at));
    setText(summary, summarise(sessions, search, hasMore));
    more.hidden = !hasMore;
    noMatch.hidden = sessions.length > 0;
    empty.hidden = sessions.length > 0 || Boolean(search);
    listing.hidden = tools.hidden = !empty.hidden;
    drawCompare();
  }

  async function load() {
    const search = filter.value.trim();
    const found = await listSessions(search, pages, signal);
    await heldUp.refresh(found.sessions);
    if (search === filter.value.trim()) draw(found, search);
  }

  return {
    title: "Sessions",
    element: h("div", { class: "stack" }, heading, listing, more, empty),
    load,
  };
}

function summarise(sessions, search, hasMore) {
  if (sessions.length === 0) return "";
  const total = format.plural(sessions.length, search ? "matching session" : "session");
  const running = sessions.filter((s) => format.isRunning(s) && !mayBeHeldUp(s)).length;
  return hasMore
    ? `The first ${total} by id · ${running} of them running`
    : `${total} · ${running} running`;
}
