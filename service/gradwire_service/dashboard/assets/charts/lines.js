// A line is a list of [step, height] in order of step. A height of null is a gap.

/** A centred moving average, which does not lag. It keeps gaps. */
export function smoothed(line) {
  const reach = Math.ceil(line.length / 60);
  return line.map(([step, height], i) => {
    if (height == null) return [step, null];
    const near = line.slice(Math.max(0, i - reach), i + reach + 1).filter(([, h]) => h != null);
    // Divided first, since a sum of heights near 1e308 would overflow.
    return [step, near.reduce((mean, [, other]) => mean + other / near.length, 0)];
  });
}

/**
 * The unbroken stretches of a line from step `first` to `last`, as lists of
 * `{ step, height, isCut }`. One that runs past either end is cut there.
 */
export function stretches(line, first, last) {
  const all = [[]];
  line.forEach(([step, height], i) => {
    if (height == null) return all.push([]);
    const [stepBefore, heightBefore] = line[i - 1] ?? [];
    for (const end of [first, last]) {
      if (heightBefore == null || end <= stepBefore || step <= end) continue;
      const share = (end - stepBefore) / (step - stepBefore);
      const between = (1 - share) * heightBefore + share * height;
      all.at(-1).push({ step: end, height: between, isCut: true });
    }
    if (first <= step && step <= last) all.at(-1).push({ step, height, isCut: false });
  });
  return all.filter((stretch) => stretch.length > 0);
}
