// Which samples a cursor reads. Each line is one session's samples, in order of step.

const distance = ({ from, to }, step) => Math.max(from - step, step - to, 0);

/**
 * For each line its sample at `step`, or undefined if it has none there.
 * `slack` is how many steps apart two samples may be and still look like one place on the screen.
 */
export function samplesNear(lines, step, slack) {
  // The cursor goes to the closest sample of any line, unless it is in a hole or past the end.
  const candidates = lines.map((line) => closest(line, step, slack)).filter(Boolean);
  const nearest = closest(candidates, step);
  if (!nearest) return lines.map(() => undefined);
  const target = Math.min(Math.max(step, nearest.from), nearest.to);
  // Runs send at different steps, so the others' samples may be a little off, but a line that has
  // not begun or has ended has no value.
  const covers = (line) => line[0]?.from <= target && target <= line.at(-1).to;
  return lines.map((line) => (covers(line) ? closest(line, target, slack) : undefined));
}

/** The sample closest to `step`, if it is within `reach` steps. Of several, the last. */
export function closest(samples, step, reach = Infinity) {
  const closer = (a, b) => (distance(b, step) <= distance(a, step) ? b : a);
  const best = samples.reduce(closer, samples[0]);
  return best && distance(best, step) <= reach ? best : undefined;
}
