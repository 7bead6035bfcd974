// How values become heights. A diverging run reaches 1e308 and a converged one 1e-308, which is
// more than uPlot's own scales take, so it is only ever given numbers of modest size.

const TICKS = 4;

export const logScale = {
  accepts: (value) => value > 0,
  toHeight: Math.log10,
  toValue: (height) => 10 ** height,
  ticks(low, high) {
    if (high - low > 2) return multiples(Math.ceil((high - low) / (TICKS + 1)), low, high);
    if (high - low < 0.8) return roundNumbers(10 ** low, 10 ** high).map(Math.log10);
    return multiples(1, Math.floor(low), high)
      .flatMap((decade) => [1, 2, 5].map((factor) => decade + Math.log10(factor)))
      .filter((height) => low <= height && height <= high);
  },
};

export function linearScale(values) {
  const largest = Math.max(...values.map(Math.abs), 1e-300);
  const unit = 10 ** Math.floor(Math.log10(largest));
  return {
    accepts: () => true,
    toHeight: (value) => value / unit,
    toValue: (height) => height * unit,
    ticks: (low, high) => (largest > 1e-300 ? roundNumbers(low, high) : [0]),
  };
}

/** The range of heights to show, with room around a line that is flat. */
export function padded(low, high) {
  if (low == null) return [0, 1];
  const pad = high - low > 1e-6 ? 0.06 * (high - low) : 0.5;
  return [low - pad, high + pad];
}

function roundNumbers(low, high) {
  const rough = (high - low) / (TICKS + 1);
  const magnitude = 10 ** Math.floor(Math.log10(rough));
  const gap = magnitude * [1, 2, 5, 10].find((factor) => factor * magnitude >= rough);
  return multiples(gap, low, high);
}

function multiples(gap, low, high) {
  const first = Math.ceil(low / gap);
  const length = Math.floor(high / gap) - first + 1;
  return Array.from({ length }, (_, i) => (first + i) * gap);
}

/** A centred moving average, which does not lag. It keeps gaps. */
export function smoothed(heights) {
  const reach = Math.ceil(heights.length / 60);
  return heights.map((height, i) => {
    if (height == null) return null;
    const near = heights
      .slice(Math.max(0, i - reach), i + reach + 1)
      .filter((other) => other != null);
    return near.reduce((sum, other) => sum + other) / near.length;
  });
}
