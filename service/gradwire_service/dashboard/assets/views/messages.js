// What stands in for a view: no token, or no such session.

import { checkToken, token } from "../api.js";
import { h } from "../dom.js";
import { field, form } from "../forms.js";

function message(title, text, ending) {
  const parts = [h("h1", {}, title), h("p", { class: "muted" }, text), ending];
  return h("section", { class: "card message" }, parts);
}

export function signInView(proceed) {
  const input = { name: "secret", type: "password", required: true, autofocus: true };
  const element = message(
    "Sign in",
    "This service needs a token. It is kept in this tab until you close it.",
    form({
      fields: [field("Token", { ...input, pattern: "[ -~]+", title: "ASCII characters only" })],
      buttons: [h("button", { class: "primary" }, "Sign in")],
      async submit({ secret }) {
        await checkToken(secret);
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
