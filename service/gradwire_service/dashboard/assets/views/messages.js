// The views that stand in for another: no token, or no such session.

import { checkToken, token } from "../api.js";
import { h } from "../dom.js";
import { field, form } from "../forms.js";

function message(title, text, ending) {
  const parts = [h("h1", {}, title), h("p", { class: "muted" }, text), ending];
  return { title, element: h("section", { class: "card message" }, parts) };
}

export function signInView(proceed) {
  const input = { name: "secret", type: "password", required: true, autofocus: true };
  return message(
    "Sign in",
    "This service needs a token. It is kept in this tab until you close it.",
    form({
      fields: [field("Token", { ...input, pattern: "[ -~]+", title: "ASCII characters only" })],
      buttons: [h("button", { class: "primary" }, "Sign in")],
      async submit({ secret }) {
        await checkToken(secret).catch((error) => {
          throw error.status === 401 ? new Error("The service does not know this token.") : error;
        });
        token.set(secret);
        proceed();
      },
    }),
  );
}

export const missingView = (detail) =>
  message("Not found", detail, h("a", { href: "#" }, "All sessions"));
