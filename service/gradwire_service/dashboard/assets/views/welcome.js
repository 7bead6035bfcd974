// What to paste when there are no sessions yet.

import { token } from "../api.js";
import { button, h, toast } from "../dom.js";

export function welcome() {
  const url = new URL(".", location).href.replace(/\/$/, "");
  const curl = token.get() ? 'curl -H "Authorization: Bearer $GRADWIRE_TOKEN"' : "curl";
  const snippets = {
    "Watch a small network train": [`gradwire demo --url ${url}`],
    "Take a step from any language": [
      `${curl} ${url}/v1/sessions \\`,
      `  -d '{"id":"first","optimizer":{"name":"adam","lr":0.1},"params":{"w":[1,2]}}'`,
      `${curl} ${url}/v1/sessions/first/step \\`,
      `  -d '{"step":0,"grads":{"w":[0.5,-0.5]},"loss":1.0}'`,
    ],
    "Train from Python": [
      "import numpy as np",
      "from gradwire import Client",
      "",
      "w = np.ones(10)",
      `with Client("${url}") as client:`,
      `    session = client.create(w, optimizer={"name": "adam", "lr": 0.01})`,
      "    for _ in range(200):",
      "        session.update(w, 2 * w, loss=w @ w)",
    ],
  };
  const advice = token.get() ? " First put your token in GRADWIRE_TOKEN." : "";
  return h(
    "section",
    { class: "card welcome" },
    h("h2", {}, "No sessions yet"),
    h("p", { class: "muted" }, `Paste one of these, and its session appears here.${advice}`),
    Object.entries(snippets).map(([title, lines]) => snippet(title, lines.join("\n"))),
  );
}

function snippet(title, code) {
  const copy = () =>
    navigator.clipboard.writeText(code).then(
      () => toast("Copied."),
      (error) => toast(error.message),
    );
  // Browsers offer the clipboard only over HTTPS and on loopback.
  const copier = navigator.clipboard && button("Copy", copy, { "aria-label": `Copy: ${title}` });
  return h(
    "figure",
    {},
    h("figcaption", {}, h("h3", {}, title), copier),
    h("pre", { tabindex: 0 }, code),
  );
}
