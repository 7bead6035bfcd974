export function rosenbrock([x, y]) {
  const valley = y - x * x;
  return {
    loss: 100 * valley * valley + (1 - x) * (1 - x),
    gradient: [-400 * x * valley - 2 * (1 - x), 200 * valley],
  };
}

/** The squared distance to `target`. */
export const bowl = (target) => (x) => ({
  loss: target.reduce((sum, each, i) => sum + (x[i] - each) ** 2, 0),
  gradient: target.map((each, i) => 2 * (x[i] - each)),
});
