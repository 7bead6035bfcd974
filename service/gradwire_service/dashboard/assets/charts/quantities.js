// Which charts there are, in what order, and what each says beside its lines.
//
// A quantity is `{ key, title, size, suitsLog, isNoisy, remark, absent }`. `absent` stands in for
// a chart that has no values.

import { metricKey, metricName } from "../history.js";
import { someGroupHasOwnRate } from "../rates.js";

const LOSS = { key: "loss", title: "Loss", size: "main", suitsLog: true, isNoisy: true };
const OF_UPDATES = [
  { key: "lr", title: "Learning rate" },
  { key: "grad_norm", title: "Gradient norm", suitsLog: true, isNoisy: true },
  { key: "update_norm", title: "Update norm", suitsLog: true, isNoisy: true },
];
const STALENESS = { key: "staleness", title: "Staleness", size: "strip", isNoisy: true };
const NO_REPORT = "Report a validation metric to see it here.";
const UNNAMED = "Metric";
const OWN_TITLES = [UNNAMED, ...[LOSS, ...OF_UPDATES, STALENESS].map(({ title }) => title)];

const byName = new Intl.Collator("en", { numeric: true }).compare;

/** The key of the quantity by which a plateau schedule cuts the rate, or null. */
function watchedKey({ schedule }) {
  if (schedule.name !== "plateau") return null;
  return schedule.every ? "loss" : metricKey(schedule.metric);
}

/** The keys of the metrics that were sent or are watched: watched, then unnamed, then by name. */
export function metricKeys(sentKeys, sessions) {
  const watched = sessions.map(watchedKey).filter(Boolean);
  const isMetric = (key) => key === metricKey(null) || metricName(key) != null;
  return [...new Set([...watched, ...sentKeys.toSorted(byName)])].filter(isMetric);
}

/** A metric's name, told apart from a chart of the service's own that has the same. */
export function metricTitle(key) {
  const name = metricName(key);
  return OWN_TITLES.includes(name) ? `${name} (metric)` : (name ?? UNNAMED);
}

/** `runs` are the sessions that exist, as `{ session, keys }` with the keys that each has sent. */
export function quantitiesOf(runs) {
  const sessions = runs.map(({ session }) => session);
  const sent = new Set(runs.flatMap(({ keys }) => keys));
  const [leading = metricKey(null), ...others] = metricKeys([...sent], sessions);
  const metric = (key) => ({ key, title: metricTitle(key), absent: NO_REPORT });
  const awaited = (key) => (sessions.some(awaitsFirst(key)) ? "No updates yet." : null);
  const all = [
    { ...LOSS, absent: whyNoLoss(sessions) },
    { ...metric(leading), size: "beside" },
    ...OF_UPDATES.map((quantity) => ({ ...quantity, absent: awaited(quantity.key) })),
    STALENESS,
    ...others.map(metric),
  ];
  return all
    .filter(({ key, absent }) => sent.has(key) || absent)
    .map((quantity) => ({ ...quantity, remark: remarkOn(quantity.key, runs) }));
}

function remarkOn(key, runs) {
  if (key !== "lr") return watchersOf(key, runs);
  const hasOthers = runs.some(({ session }) => someGroupHasOwnRate(session));
  return hasOthers ? "Groups with their own rate do not use this one." : "";
}

const awaitsFirst = (key) => (session) =>
  session.history_step === 0 && (key !== "lr" || session.takes_lr);

function whyNoLoss(sessions) {
  if (sessions.length > 0 && sessions.every(({ privacy }) => privacy)) {
    return "A private session keeps no loss.";
  }
  return "Send loss with a step.";
}

function watchersOf(key, runs) {
  const sentences = runs
    .filter(({ session }) => watchedKey(session) === key)
    .map(({ session, keys }) => {
      const whose = runs.length > 1 ? ` of ${session.id}` : "";
      const lack = keys.includes(key) ? "" : ", and has had no report of it";
      return `The plateau schedule${whose} watches this${lack}.`;
    });
  return sentences.join(" ");
}
