// One session's samples for the charts: the whole run, and a closer read of the steps in view.

import { lastStep, readRange } from "../history.js";
import { samplesByKey, spliced } from "./samples.js";

const DETAIL_POINTS = 1500;
// A little more than the view is read, so that its line reaches both edges and a pinch has room.
const MARGIN_SHARE = 0.1;
const LEAST_MARGIN = 200;

const SETTLE_MS = 80;
const RETRY_MS = 2000;
const LONGEST_PAUSE_MS = 10_000;
const PAUSE_PER_WORK = 4;

/**
 * Keeps the samples as fine as the zoom deserves, and calls `onDetail` when a read has ended.
 * It makes one read at a time, so replies cannot overtake each other, and the samples that it has
 * stay until finer ones come.
 */
export function chartedRun(id, onDetail, signal) {
  let whole = { points: [], samples: new Map(), end: 0 };
  let zoom = null;
  let detail = null; // The latest closer read, with the `whole` and the `zoom` that it was for.
  let hasFailed = false;
  let isReading = false;
  let timer;
  let restedAt = 0;

  /** Takes the whole run's points, and says whether they are new. */
  function setPoints(points) {
    if (points === whole.points) return false;
    const end = lastStep(points);
    if (end < whole.end) detail = null; // The run went back to a checkpoint.
    whole = { points, samples: samplesByKey(points), end };
    plan();
    return true;
  }

  function setZoom(range) {
    zoom = range;
    plan();
  }

  /** Whether the whole run's points sum up any of the steps in view. */
  const isCoarse = () => zoom != null && stretchesIn(whole.points, zoom).length > 0;

  /** Whether a read for the steps in view would be no finer than the last one. */
  function isDetailed() {
    if (!detail) return false;
    const [first, last] = detail.range;
    const covers = first <= zoom[0] && Math.min(zoom[1], whole.end) <= last;
    return covers && (!detail.isThinned || String(zoom) === String(detail.zoom));
  }

  /** A new zoom is read at once. A refresh waits in proportion to the time that reads take. */
  function plan() {
    clearTimeout(timer);
    if (!isCoarse()) {
      detail = null;
      hasFailed = false;
      return;
    }
    if (isReading || (isDetailed() && detail.whole === whole)) return;
    const mayWait = isDetailed() || hasFailed;
    timer = setTimeout(readDetail, mayWait ? restedAt - performance.now() : SETTLE_MS);
  }

  async function readDetail() {
    if (signal.aborted) return;
    const asked = { whole, zoom, range: withMargin(zoom, whole.end) };
    const started = performance.now();
    isReading = true;
    const reply = await readRange(id, asked.range, DETAIL_POINTS, signal).catch(() => null);
    isReading = false;
    hasFailed = !reply;
    const pause = Math.min(PAUSE_PER_WORK * (performance.now() - started), LONGEST_PAUSE_MS);
    restedAt = performance.now() + (hasFailed ? RETRY_MS : pause);
    if (reply && asked.whole.end <= whole.end) {
      const { points, thinned } = reply;
      detail = { ...asked, points, samples: samplesByKey(points), isThinned: thinned };
    }
    plan();
    onDetail();
  }

  /** The samples of one quantity: those of the `whole` run, and the `finest` that have come. */
  function samplesOf(key) {
    const coarse = whole.samples.get(key) ?? [];
    const finest = detail && spliced(coarse, detail.samples.get(key) ?? [], detail.range);
    return { whole: coarse, finest: finest ?? coarse };
  }

  /** Why the steps in view are not as fine as they might be: "failed", "folded" or null. */
  function shortfall() {
    if (hasFailed) return "failed";
    const isFinest = isDetailed() && !detail.isThinned;
    return isFinest && stretchesIn(detail.points, zoom).length > 0 ? "folded" : null;
  }

  return {
    setPoints,
    setZoom,
    samplesOf,
    shortfall,
    keys: () => [...whole.samples.keys()],
    end: () => whole.end,
  };
}

const stretchesIn = (points, [first, last]) =>
  points.filter(({ stretch }) => stretch && stretch.first <= last && first <= stretch.last);

function withMargin([first, last], end) {
  const margin = Math.max(Math.ceil(MARGIN_SHARE * (last - first)), LEAST_MARGIN);
  return [Math.max(first - margin, 0), Math.min(last + margin, end)];
}
