// Which recorded points a cursor reads. Each line is a list of [step, value] in order of step.

/**
 * For each line its point near `step`, or undefined if it has none there.
 * `slack` is how many steps apart two points may be and still look like one place on the screen.
 */
export function pointsNear(lines, step, slack) {
  // The cursor goes to the closest point of any line, unless it is in a hole or past the end.
  const candidates = lines
    .map((line) => closest(line, step, Math.max(slack, usualGap(line) / 2)))
    .filter(Boolean);
  const [target] = closest(candidates, step) ?? [];
  // Histories keep different steps, so the others' points may be a little off, but a line that
  // has not begun or has ended has no value.
  const covers = (line) => line[0]?.[0] <= target && target <= line.at(-1)[0];
  return lines.map((line) => (covers(line) ? closest(line, target, slack) : undefined));
}

/** The point closest to `step`, if it is within `reach` steps. */
export function closest(points, step, reach = Infinity) {
  const distance = ([at]) => Math.abs(at - step);
  const best = points.reduce((a, b) => (distance(b) < distance(a) ? b : a), points[0]);
  return best && distance(best) <= reach ? best : undefined;
}

/** The median number of steps from one point to the next. */
function usualGap(line) {
  const gaps = line.slice(1).map(([step], i) => step - line[i][0]);
  return gaps.sort((a, b) => a - b)[Math.floor((gaps.length - 1) / 2)] ?? 1;
}
