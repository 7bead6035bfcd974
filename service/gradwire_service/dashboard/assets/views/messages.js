// What stands in for a view: no token, or no such session.

import { checkToken, onlySession, token } from "../api.js";
import { h } from "../dom.js";
import { field, form } from "../forms.js";
import { reword } from "../problems.js";

const NEEDED = "This service needs a token. It is kept in this tab until you close it.";
const ENDED = "The token has expired or was revoked, or its session is gone.";
const FOR_A_WORKER = "A worker's token cannot watch a session. Ask its owner for a viewer's.";

function message(title, text, ending) {
  const parts = [h("h1", {}, title), h("p", { class: "muted" }, text), ending];
  return h("section", { class: "card message" }, parts);
}

function check(secret) {
  const owner = location.pathname.match(/\/owners\/([^/]+)\/$/)?.[1];
  const elsewhere = `This token is not for these sessions. Take /owners/${owner} out of the address.`;
  if (!onlySession(secret)) {
    return owner ? checkToken(secret).catch(reword("forbidden", elsewhere)) : checkToken(secret);
  }
  const isElsewhere = owner && owner !== (secret.split("~")[1] || "-");
  return checkToken(secret)
    .catch(reword("unauthorized", ENDED))
    .catch(reword("forbidden", isElsewhere ? elsewhere : FOR_A_WORKER));
}

/** `hasEnded` says that a viewer's token has just stopped working. */
export function signInView(proceed, hasEnded) {
  const input = { name: "secret", type: "password", required: true, autofocus: true };
  const element = message(
    "Sign in",
    hasEnded ? `${ENDED} Sign in with another.` : NEEDED,
    form({
      fields: [field("Token", { ...input, pattern: "[ -~]+", title: "ASCII characters only" })],
      buttons: [h("button", { class: "primary" }, "Sign in")],
      async submit({ secret: typed }) {
        const secret = typed.trim();
        await check(secret);
        token.set(secret);
        proceed();
      },
    }),
  );
  return { title: "Sign in", element };
}

export const missingCard = (id) =>
  message(
    "Not found",
    `No session is named “${id}”. If one is created, it will appear here.`,
    h("a", { href: "#" }, "All sessions"),
  );
