// The numbers at the top of a session's page.

import { card, h, setChildren } from "../dom.js";
import * as format from "../format.js";
import { latestValues, metricName } from "../history.js";
import { hasRate, isOver, isOverridden, rateInUse, someGroupHasOwnRate } from "../rates.js";

function figure(label, value, note) {
  const term = h("dt", {}, h("span", {}, label), note && h("small", {}, note));
  return h("div", {}, term, h("dd", {}, value));
}

function reading(label, latest) {
  return figure(label, format.reading(latest), format.atStep(latest.step));
}

function loss(session) {
  const { text, note } = format.loss(session);
  return figure("Loss", text, note);
}

function rate(session) {
  const value = format.number(rateInUse(session));
  return isOverridden(session)
    ? figure("Latest rate", value, "from the script")
    : figure("Next rate", value, someGroupHasOwnRate(session) && "some groups have their own");
}

function pace(session) {
  const isKnown = format.hasStepped(session) && session.steps_per_second;
  if (!isKnown) return figure("Steps/s", format.ABSENT);
  const note = format.isRunning(session) ? null : "while it ran";
  return figure("Steps/s", format.speed(session.steps_per_second), note);
}

function ownFigures(session, latest) {
  const { status, privacy_spent: spent } = session;
  return [
    figure("Step", format.step(session)),
    loss(session),
    status && !status.done && figure("Best loss", format.number(status.best_loss)),
    latest.metric && reading("Metric", latest.metric),
    hasRate(session) && !isOver(session) && rate(session),
    spent && figure("Epsilon", format.number(spent.epsilon), `delta ${format.number(spent.delta)}`),
    pace(session),
    figure("Parameters", format.size(session.parameters)),
    session.bytes_in != null && figure("Bytes in", format.bytes(session.bytes_in)),
    session.bytes_out != null && figure("Bytes out", format.bytes(session.bytes_out)),
  ];
}

function namedMetrics(latest) {
  const keys = Object.keys(latest).filter(metricName);
  return keys.sort().map((key) => reading(metricName(key), latest[key]));
}

export function figureCards() {
  const own = h("dl", { class: "card figures" });
  const named = h("dl", { class: "figures" });
  const metrics = card("Metrics", named);

  function update(session, points) {
    const latest = latestValues(points);
    setChildren(own, ownFigures(session, latest));
    setChildren(named, namedMetrics(latest));
    metrics.hidden = !named.hasChildNodes();
  }

  return { own, metrics, update };
}
