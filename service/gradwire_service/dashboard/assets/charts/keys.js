// What keys do on a plot.

import { overlapping } from "./samples.js";

const MOVES = { ArrowLeft: -1, ArrowRight: 1, PageDown: -25, PageUp: 25, Home: -1e9, End: 1e9 };
const ZOOMS = { "+": 0.5, "=": 0.5, "-": 2 };

/**
 * `samples()` gives those of all the plot's lines. `view` gives the `steps()` in view and the
 * `cursor()`, and hears of `onCursor(step)` and `onZoom(range)`.
 */
export function followKeys(host, samples, view) {
  function moveBy(count) {
    const [first, last] = view.steps();
    const middle = ({ from, to }) => Math.round((Math.max(from, first) + Math.min(to, last)) / 2);
    const stops = [...new Set(overlapping(samples(), view.steps()).map(middle))];
    stops.sort((a, b) => a - b);
    const cursor = view.cursor() ?? last;
    const from = Math.max(
      stops.findLastIndex((step) => step <= cursor),
      0,
    );
    view.onCursor(stops[Math.min(Math.max(from + count, 0), stops.length - 1)]);
  }

  function zoomBy(factor) {
    const centre = view.cursor() ?? view.steps()[1];
    view.onZoom(view.steps().map((end) => centre + (end - centre) * factor));
  }

  host.addEventListener("keydown", (event) => {
    if (event.key === "Escape") return view.onCursor(null);
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    if (event.key in ZOOMS) return zoomBy(ZOOMS[event.key]);
    if (!(event.key in MOVES)) return;
    event.preventDefault();
    moveBy(MOVES[event.key]);
  });
}
