// Picks the view that the address names, and keeps it fresh.
//
// A view is `{ title, element, load }`. `load` fetches and draws, and is called again and again.

import { isMissing, token } from "./api.js";
import { setText } from "./dom.js";
import { poll } from "./poll.js";
import { compareView } from "./views/compare.js";
import { listView } from "./views/list.js";
import { missingView, signInView } from "./views/messages.js";
import { sessionView } from "./views/session.js";

const main = document.querySelector("#view");
const trouble = document.querySelector("#trouble");
const signOut = document.querySelector("#sign-out");
let visit;

function route() {
  const address = new URLSearchParams(location.hash.slice(1));
  const [id, ids] = [address.get("session"), address.get("compare")];
  if (id) show((signal) => sessionView(id, signal));
  else if (ids) show((signal) => compareView(ids.split(","), signal));
  else show(listView);
}

/** `makeView` gets a signal that aborts when the view is left. */
function show(makeView) {
  const isFirst = !visit;
  visit?.abort();
  const { signal } = (visit = new AbortController());
  const view = makeView(signal);

  document.title = `${view.title} · Gradwire`;
  document.querySelector("dialog")?.close();
  signOut.hidden = !token.get();
  setText(trouble, "");
  main.replaceChildren(view.element);
  scrollTo(0, 0);
  (main.querySelector("[autofocus]") ?? (isFirst ? null : main))?.focus({ preventScroll: true });
  if (view.load) poll(() => refresh(view, signal), signal);
}

async function refresh(view, signal) {
  try {
    await view.load();
    setText(trouble, "");
  } catch (error) {
    if (signal.aborted) return;
    if (error.status === 401) {
      token.clear();
      show(() => signInView(route));
    } else if (isMissing(error)) {
      show(() => missingView(error.message));
    } else {
      setText(trouble, `${error.message} Trying again…`);
    }
  }
}

signOut.addEventListener("click", () => {
  token.clear();
  route();
});
addEventListener("hashchange", route);
route();
