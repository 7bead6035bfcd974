// Messages that stay until they are dismissed, since they may come while the user looks away.

import { button, h } from "./dom.js";

let list = document.querySelector("#notices");

/** Shows a message, and returns a function that puts a later one in its place. */
export function notify(message) {
  const [home, text] = [list, h("span")];
  const dismiss = button("Dismiss", () => notice.remove());
  const notice = h("p", { class: "notice warning" }, text, dismiss);

  function say(words) {
    text.textContent = words;
    home.append(notice);
  }

  say(message);
  return say;
}

/** Also drops the later words of each notice, which belong to the user who has left. */
export function clearNotices() {
  const empty = list.cloneNode();
  list.replaceWith(empty);
  list = empty;
}
