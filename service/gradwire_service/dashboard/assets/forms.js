// Forms that call the service, and show its refusal in its own words.

import { button, h } from "./dom.js";

export function field(label, attributes) {
  const input = h("input", { autocomplete: "off", spellcheck: "false", ...attributes });
  return h("label", { class: "field" }, label, input);
}

/** `submit` gets the fields' trimmed values by name. What it throws is shown in the form. */
export function form({ fields = [], buttons, submit }) {
  const refusal = h("p", { class: "notice danger", role: "alert" });
  const element = h("form", { onsubmit }, fields, refusal, h("div", { class: "actions" }, buttons));

  async function onsubmit(event) {
    event.preventDefault();
    if (element.ariaBusy) return;
    const entries = [...new FormData(element)].map(([name, value]) => [name, value.trim()]);
    element.ariaBusy = "true";
    refusal.textContent = "";
    try {
      await submit(Object.fromEntries(entries));
    } catch (error) {
      refusal.textContent = error.message;
    } finally {
      element.ariaBusy = null;
    }
  }

  return element;
}

/** A form in a modal dialog, which closes once `submit` succeeds. */
export function ask({ title, text, fields, verb, isDangerous, submit }) {
  const dialog = h("dialog", { "aria-label": title, onclose: () => dialog.remove() });
  const buttons = [
    button("Cancel", () => dialog.close()),
    h("button", { class: isDangerous ? "danger" : "primary" }, verb),
  ];
  const submitAndClose = (values) => submit(values).then(() => dialog.close());
  dialog.append(h("h2", {}, title), h("p", {}, text));
  dialog.append(form({ fields, buttons, submit: submitAndClose }));
  document.body.append(dialog);
  dialog.showModal();
  dialog.querySelector("input")?.select();
}
