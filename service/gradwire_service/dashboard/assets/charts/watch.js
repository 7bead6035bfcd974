// Where an element is on the screen, learnt without making the browser lay the page out.

/**
 * Gives `{ size, isNear, stop }`, kept up to date. `size` is null while the element has none, and
 * it `isNear` within a screen's height of the window.
 */
export function watchBox(element, { onResize, onApproach }) {
  const resizes = new ResizeObserver((entries) => {
    const { width, height } = entries.at(-1).contentRect;
    box.size = width > 0 ? { width, height } : null;
    onResize();
  });
  const onCrossing = (entries) => {
    box.isNear = entries.at(-1).isIntersecting;
    if (box.isNear) onApproach();
  };
  const crossings = new IntersectionObserver(onCrossing, { rootMargin: "100% 0px" });
  const observers = [resizes, crossings];
  const box = { size: null, isNear: false, stop: () => observers.forEach((o) => o.disconnect()) };
  for (const observer of observers) observer.observe(element);
  return box;
}
