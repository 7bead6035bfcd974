// Repeats a task without ever being a load on the service.

const SHORTEST_PAUSE_MS = 1000;
const LONGEST_PAUSE_MS = 10_000;
const PAUSE_PER_WORK = 4;

let wake = () => {};

/** Skip the current pause, as after a change that the user made. */
export const pollNow = () => wake();

/** One call at a time, none while the tab is hidden, and fewer when the calls are slow. */
export async function poll(task, signal) {
  while (!signal.aborted) {
    const { promise: woken, resolve } = Promise.withResolvers();
    wake = resolve;
    if (!document.hidden) {
      const started = performance.now();
      await task();
      const pause = PAUSE_PER_WORK * (performance.now() - started);
      setTimeout(resolve, Math.min(Math.max(pause, SHORTEST_PAUSE_MS), LONGEST_PAUSE_MS));
    }
    await woken;
  }
}

document.addEventListener("visibilitychange", pollNow);
