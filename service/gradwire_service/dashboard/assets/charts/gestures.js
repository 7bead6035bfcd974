// What a mouse, a pen or fingers do on a plot. Its `touch-action` leaves swipes up and down to the
// browser, which then cancels the pointer and scrolls the page.

const LEAST_DRAG_PIXELS = 6;

/** `view` gives the `steps()` in view, and hears of `onCursor(step)` and `onZoom(range)`. */
export function followPointers(host, plot, view) {
  const pressed = new Map(); // The latest event of each pointer that is down.
  let dragStart = null;
  let pinchStart = null;

  const isTouch = (event) => event.pointerType === "touch";
  const hover = (event) => view.onCursor(Math.round(plot.stepAt(event.clientX)));

  /** The steps that a drag has crossed, or null if it is too short to be meant. */
  function dragged({ clientX }) {
    if (!dragStart || Math.abs(clientX - dragStart.clientX) < LEAST_DRAG_PIXELS) return null;
    const [from, to] = [dragStart.clientX, clientX].map(plot.stepAt).sort((a, b) => a - b);
    return from < to ? [from, to] : null;
  }

  /** The step midway between two fingers, and the pixels between them. */
  function fingers() {
    const [a, b] = pressed.values();
    const spread = Math.hypot(a.clientX - b.clientX, a.clientY - b.clientY);
    return { middle: plot.stepAt((a.clientX + b.clientX) / 2), spread: Math.max(spread, 1) };
  }

  /** Stretches the steps as the fingers spread, and keeps the same step between them. */
  function pinch() {
    const { middle, spread } = fingers();
    const [first, last] = view.steps();
    const span = (pinchStart.span * pinchStart.spread) / spread;
    const from = pinchStart.middle - (span * (middle - first)) / (last - first);
    view.onZoom([from, from + span]);
  }

  function pointerdown(event) {
    if (event.button !== 0) return;
    host.setPointerCapture(event.pointerId);
    pressed.set(event.pointerId, event);
    const [first, last] = view.steps();
    dragStart = pressed.size === 1 ? event : null;
    pinchStart = pressed.size === 2 ? { ...fingers(), span: last - first } : null;
    plot.showSelection(null);
    if (isTouch(event)) view.onCursor(null);
  }

  function pointermove(event) {
    if (pressed.has(event.pointerId)) pressed.set(event.pointerId, event);
    if (pinchStart) return pinch();
    plot.showSelection(dragged(event));
    if (!isTouch(event)) hover(event);
  }

  function pointerup(event) {
    const range = dragged(event);
    const isTap = dragStart && !range;
    release(event);
    if (range) view.onZoom(range);
    // No click follows a tap that comes soon after a quick drag.
    else if (isTap) hover(event);
  }

  function release(event) {
    pressed.delete(event.pointerId);
    dragStart = pinchStart = null;
    plot.showSelection(null);
  }

  function dblclick(event) {
    view.onZoom(null);
    hover(event);
  }

  const listeners = {
    pointerdown,
    pointermove,
    pointerup,
    lostpointercapture: release, // Also follows a cancelled pointer.
    pointerleave: (event) => isTouch(event) || view.onCursor(null),
    click: hover, // A finger cannot hover, so a tap reads the values, and they stay.
    dblclick,
  };
  for (const [type, listener] of Object.entries(listeners)) {
    host.addEventListener(type, (event) => plot.isDrawn() && listener(event));
  }
}
