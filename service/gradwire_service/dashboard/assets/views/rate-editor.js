// The field for a learning rate, with the service's forecast of what it would do.

import { previewChange } from "../api.js";
import { h, setChildren } from "../dom.js";
import * as format from "../format.js";
import { field } from "../forms.js";
import { reword } from "../problems.js";
import { isOver, isOverridden, isScheduled, obstacle, rateInUse } from "../rates.js";
import { readRate } from "../typed-rate.js";

const SHOWN_DIGITS = 6;

/**
 * `changes()` gives what to send, which is `untouched` until the user edits something. `headings`
 * name the forecast's two columns. `update(session)` keeps the forecast current.
 */
export function rateEditor(opened, { untouched, headings }) {
  const shown = rateInUse(opened);
  const shownText = shown == null ? "" : format.number(shown, SHOWN_DIGITS);
  let session = opened;
  let isEdited = false;
  let forecasting;
  let needsRetry = false;

  const rateField = field("Learning rate", { inputmode: "decimal", value: shownText });
  const input = rateField.querySelector("input");
  const replace = h("input", { type: "checkbox" });
  const offer = h(
    "label",
    { class: "option" },
    replace,
    "Replace the schedule with this constant rate",
  );
  const forecast = h("div", { class: "forecast", "aria-live": "polite" });
  const parts = [rateField, isScheduled(opened) && offer, forecast];
  const element = h("div", { class: "fields" }, parts);

  function changes() {
    if (!isEdited && !replace.checked) return untouched;
    // The field's text is rounded, and the rounded rate would count as a new one.
    const rate = shownText && input.value.trim() === shownText ? shown : readRate(input.value);
    return replace.checked ? { schedule: null, optimizer: { lr: rate } } : { next_lr: rate };
  }

  const explain = (error) => reword("invalid", obstacle(session, replace.checked))(error);

  async function drawForecast() {
    forecasting?.abort();
    const { signal } = (forecasting = new AbortController());
    needsRetry = false;
    try {
      const asked = changes();
      const after = asked ? await previewChange(session.id, asked, signal).catch(explain) : session;
      if (!signal.aborted) setChildren(forecast, comparison(headings, session, after));
    } catch (error) {
      if (signal.aborted) return;
      needsRetry = error.isRefusal === false;
      setChildren(forecast, h("p", { class: "muted" }, error.message));
    }
  }

  function update(fresh) {
    const hasChanged = fresh.updated_at !== session.updated_at;
    session = fresh;
    if ((hasChanged || needsRetry) && element.isConnected) drawForecast();
  }

  element.addEventListener("input", ({ target }) => {
    isEdited ||= target === input;
    setChildren(forecast, comparison(headings, session, null));
    drawForecast();
  });
  setChildren(forecast, comparison(headings, session, null));
  drawForecast();
  return { element, changes, explain, update };
}

/** `after` is null until the service has answered. */
function comparison(headings, before, after) {
  const row = (label, text) =>
    h(
      "tr",
      {},
      h("th", { scope: "row" }, label),
      [before, after].map((each) => h("td", { class: "number" }, each ? text(each) : "…")),
    );
  const ownRate = (session) => format.number(session.lr);
  const isUnused = isOver(before) || isOverridden(before);
  const nextStep = (session) =>
    isOver(session) ? "none" : isOverridden(session) ? "the script's" : ownRate(session);
  const rows = [
    row("Next step", nextStep),
    isUnused && row("Session's own rate", ownRate),
    isScheduled(before) && row("Base rate", (session) => format.number(session.optimizer.lr)),
  ];
  const columns = headings.map((heading) => h("th", { scope: "col", class: "number" }, heading));
  const head = h("thead", {}, h("tr", {}, h("td"), columns));
  return h("table", { "aria-label": "Rates" }, head, h("tbody", {}, rows));
}
