// A session's tags, written as the filter finds them.

import { h } from "../dom.js";

export function tagChips({ tags }) {
  if (!tags) return null;
  const texts = Array.isArray(tags) ? tags : Object.entries(tags).map((pair) => pair.join("="));
  const chips = texts.map((text) => h("li", { class: "tag" }, text));
  return h("ul", { class: "tags", "aria-label": "Tags" }, chips);
}
