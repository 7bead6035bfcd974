// How values become heights, and which of them an axis shows and labels.
// A diverging run reaches 1e308 and a converged one 1e-308, so ranges and ticks are worked out
// with the power of ten set aside. Otherwise they would overflow.

const MOST_GAPS = 5;

export const linearScale = {
  accepts: () => true,
  toHeight: (value) => value,
  axis(least, greatest) {
    const largest = finite(Math.max(-least, greatest));
    if (largest === 0) return axisOf(-1, 1, [{ height: 0, value: 0 }]);
    const power = Math.max(Math.floor(Math.log10(largest)), -323); // 1e-324 rounds to 0.
    const unit = decimal(1, power);
    const [low, high] = padded(finite(least) / unit, finite(greatest) / unit);
    const ticks = roundNumbers(low, high).map((n) => ({ height: n, value: decimal(n, power) }));
    return axisOf(low, high, ticks, unit);
  },
};

export const logScale = {
  accepts: (value) => value > 0,
  toHeight: Math.log10,
  axis(least, greatest) {
    const [low, high] = padded(least, greatest);
    const ticks = logTicks(low, high).filter(({ value }) => value > 0);
    return axisOf(low, high, ticks);
  },
};

/** Round, whole steps from `first` to `last`, with at most `gaps` gaps between them. */
export function stepTicks(first, last, gaps) {
  return multiples(roundGap(Math.max(1, (last - first) / gaps)), first, last);
}

/** `levelOf` a height, like each tick's `level`, is 0 at the bottom and 1 at the top. */
function axisOf(low, high, ticks, unit = 1) {
  const level = (height) => (height - low) / (high - low);
  return {
    levelOf: (height) => level(finite(height) / unit),
    ticks: ticks
      .filter(({ height, value }) => low <= height && height <= high && Number.isFinite(value))
      .map(({ height, value }) => ({ level: level(height), value })),
  };
}

/** An average of the largest floats, which `nan_to_num` gives, can round up to infinity. */
const finite = (height) => Math.min(Math.max(height, -Number.MAX_VALUE), Number.MAX_VALUE);

/** Leaves room above and below, and more around a line that is flat. */
function padded(low, high) {
  const pad = high - low > 1e-6 ? 0.06 * (high - low) : 0.5;
  return [low - pad, high + pad];
}

/** Powers of ten over a wide range, 1, 2 and 5 over a decade or two, and even gaps within one. */
function logTicks(low, high) {
  const tick = (n, power) => ({ height: power + Math.log10(n), value: decimal(n, power) });
  const [decades, base] = [high - low, Math.floor(low)];
  if (decades > 2) {
    const rough = decades / MOST_GAPS;
    const gap = rough > 10 ? roundGap(rough) : Math.ceil(rough);
    return multiples(gap, low, high).map((power) => tick(1, power));
  }
  if (decades < 0.8) {
    return roundNumbers(10 ** (low - base), 10 ** (high - base)).map((n) => tick(n, base));
  }
  return multiples(1, base, high).flatMap((power) => [1, 2, 5].map((n) => tick(n, power)));
}

/** `n` times ten to the `power`. Parsed, since a product would be a little off a round number. */
const decimal = (n, power) => Number(`${n.toFixed(10)}e${power}`);

const roundNumbers = (low, high) => multiples(roundGap((high - low) / MOST_GAPS), low, high);

/** The least of 1, 2 and 5 times a power of ten that is not below `rough`. */
function roundGap(rough) {
  const magnitude = 10 ** Math.floor(Math.log10(rough));
  return magnitude * ([1, 2, 5].find((factor) => factor * magnitude >= rough) ?? 10);
}

function multiples(gap, low, high) {
  const first = Math.ceil(low / gap);
  const length = Math.floor(high / gap) - first + 1;
  return Array.from({ length }, (_, i) => (first + i) * gap);
}
