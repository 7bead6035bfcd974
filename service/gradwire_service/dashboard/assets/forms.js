// Forms that call the service, and show why it did not do as asked.

import { button, h } from "./dom.js";
import { writer } from "./writes.js";

export function field(label, attributes) {
  const input = h("input", { autocomplete: "off", spellcheck: "false", ...attributes });
  return h("label", { class: "field" }, label, input);
}

/**
 * `submit` gets the fields' trimmed values by name, and a function that shows a message in the
 * form. What it throws is shown there too.
 */
export function form({ fields = [], buttons, submit }) {
  const refusal = h("p", { class: "notice danger", role: "alert" });
  const actions = h("div", { class: "actions" }, buttons);
  const element = h("form", { onsubmit, oninput }, fields, refusal, actions);
  const say = (message) => (refusal.textContent = message);

  function oninput() {
    say("");
  }

  async function onsubmit(event) {
    event.preventDefault();
    if (element.ariaBusy) return;
    const entries = [...new FormData(element)].map(([name, value]) => [name, value.trim()]);
    element.ariaBusy = "true";
    say("");
    try {
      await submit(Object.fromEntries(entries), say);
    } catch (error) {
      say(error.message);
    } finally {
      element.ariaBusy = null;
    }
  }

  return element;
}

/**
 * A form in a modal dialog. `writeOf` turns its values into a write, as writes.js describes it, or
 * into null if there is nothing to send. The dialog closes once that has succeeded.
 */
export function ask({ title, text, fields, verb, isDangerous, writeOf }) {
  const dialog = h("dialog", { "aria-label": title, onclose: () => dialog.remove() });
  const send = writer(dialog);
  const buttons = [
    button("Cancel", () => dialog.close()),
    h("button", { class: isDangerous ? "danger" : "primary" }, verb),
  ];

  async function submit(values, say) {
    const write = writeOf(values);
    if (write) await send(write, say);
    else dialog.close();
  }

  dialog.append(h("h2", {}, title), h("p", {}, text), form({ fields, buttons, submit }));
  document.body.append(dialog);
  dialog.showModal();
  dialog.querySelector("input")?.select();
}

export const closeDialog = () => document.querySelector("dialog")?.close();
