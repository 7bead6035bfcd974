// Building and updating elements. Strings only ever become text nodes.

/** `h("a", { href, onclick }, "text")`. An attribute that is false or absent is left out. */
export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice(2), value);
    else if (value === true) element.setAttribute(name, "");
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  element.append(...children.flat().filter(Boolean));
  return element;
}

/** As `h`, for SVG. */
export function svg(tag, attributes = {}, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

export const button = (label, onclick, attributes = {}) =>
  h("button", { type: "button", onclick, ...attributes }, label);

export const card = (title, ...children) =>
  h("section", { class: "card", "aria-label": title }, h("h2", {}, title), ...children);

export const sessionLink = (id) => h("a", { href: `#session=${encodeURIComponent(id)}` }, id);

/** Leaves equal text alone, so that a selection survives and a screen reader stays quiet. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** As `setText`, for elements. What is equal stays, with its focus and its state. */
export function setChildren(parent, ...children) {
  const fresh = h("div", {}, ...children).childNodes;
  const old = parent.childNodes;
  const isSame = fresh.length === old.length && [...old].every((n, i) => n.isEqualNode(fresh[i]));
  if (!isSame) parent.replaceChildren(...fresh);
}

export function saveFile(blob, name) {
  const href = URL.createObjectURL(blob);
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

let toastTimer;

export function toast(message) {
  const element = document.querySelector("#toast");
  element.textContent = message;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (element.textContent = ""), 8000);
}
