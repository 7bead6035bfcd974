// Picks the view that the address names, and keeps it fresh.
//
// A view is `{ title, element, load }`. `load` fetches and draws, and is called again and again.

import { onlySession, token } from "./api.js";
import { setText } from "./dom.js";
import { closeDialog } from "./forms.js";
import { clearNotices } from "./notices.js";
import { poll } from "./poll.js";
import { compareView } from "./views/compare.js";
import { forgetTicks, listView } from "./views/list.js";
import { signInView } from "./views/messages.js";
import { sessionView } from "./views/session.js";

const SLOW_MS = 5000;

const main = document.querySelector("#view");
const trouble = document.querySelector("#trouble");
const signOut = document.querySelector("#sign-out");
const listLink = document.querySelector("#all-sessions");
let visit;
let drawnAt;

function route() {
  const only = onlySession();
  if (only) history.replaceState(null, "", `#${new URLSearchParams({ session: only })}`);
  const address = new URLSearchParams(location.hash.slice(1));
  const [id, ids] = [address.get("session"), address.get("compare")];
  if (id) show((signal) => sessionView(id, signal));
  else if (ids) show((signal) => compareView(ids.split(","), signal));
  else show((signal) => listView(address.get("filter") ?? "", signal));
}

/** `makeView` gets a signal that aborts when the view is left. */
function show(makeView) {
  const isFirst = !visit;
  visit?.abort();
  const { signal } = (visit = new AbortController());
  const view = makeView(signal);

  document.title = `${view.title} · Gradwire`;
  drawnAt = null;
  closeDialog();
  signOut.hidden = !token.get();
  listLink.hidden = Boolean(onlySession());
  setText(trouble, "");
  main.replaceChildren(view.element);
  scrollTo(0, 0);
  (main.querySelector("[autofocus]") ?? (isFirst ? null : main))?.focus({ preventScroll: true });
  if (view.load) poll(() => refresh(view, signal), signal);
}

async function refresh(view, signal) {
  const report = (text) => signal.aborted || setText(trouble, text);
  const age = drawnAt ? ` This is how things stood at ${drawnAt.toLocaleTimeString()}.` : "";
  const slow = setTimeout(report, SLOW_MS, `The service is slow to answer.${age}`);
  try {
    await view.load();
    if (!signal.aborted) drawnAt = new Date();
    report("");
  } catch (error) {
    if (signal.aborted) return;
    if (error.status === 401) {
      const hasEnded = Boolean(onlySession());
      forgetUser();
      show(() => signInView(route, hasEnded));
    } else {
      report(`${error.message}${age} Trying again…`);
    }
  } finally {
    clearTimeout(slow);
  }
}

function forgetUser() {
  token.clear();
  forgetTicks();
  clearNotices();
}

signOut.addEventListener("click", () => {
  forgetUser();
  route();
});
addEventListener("hashchange", route);
route();
