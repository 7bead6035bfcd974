// A button that saves a file, and says how that went.

import { button, toast } from "../dom.js";

export function downloadButton(label, subject, download, attributes = {}) {
  async function onclick({ target }) {
    if (target.ariaBusy) return;
    target.ariaBusy = "true";
    toast(`Downloading ${subject}…`);
    try {
      toast(`Downloaded ${await download()}.`);
    } catch (error) {
      toast(`The download failed. ${error.message}`);
    } finally {
      target.ariaBusy = null;
    }
  }
  return button(label, onclick, { title: `Download ${subject}`, ...attributes });
}
