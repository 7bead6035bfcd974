// The figures above a plot: one reading for each session, and the steps that they are of.

import { h, setText } from "../dom.js";
import * as format from "../format.js";
import { sampleText, stepsText } from "./wording.js";

export const swatch = (place) => h("span", { class: `swatch series-${place}` });

/** `where` names the steps of all the readings. If they differ, each reading names its own. */
export function createReadout(ids) {
  const where = h("span", { class: "where muted" });
  const values = ids.map(() => h("span", { class: "value" }));
  const ownSteps = ids.map(() => h("span", { class: "own-steps muted" }));
  const readings = ids.map((id, i) => {
    const whose = h("span", { class: "unseen" }, `${id} `);
    const reading = h("span", { class: "reading" }, values[i], " ", ownSteps[i]);
    return h("span", { title: id }, swatch(i), whose, reading);
  });
  const element = h("p", { class: "readout" }, readings);

  /** Takes a sample or undefined for each session, read at the `cursor` or else the latest. */
  function show(samples, cursor) {
    const places = new Set(samples.filter(Boolean).map(stepsText));
    const differ = places.size > 1;
    samples.forEach((sample, i) => {
      setText(values[i], sampleText(sample));
      setText(ownSteps[i], sample && differ ? stepsText(sample) : "");
    });
    const vague = cursor == null ? "latest" : `near step ${format.count(cursor)}`;
    setText(where, differ ? vague : ([...places][0] ?? format.atStep(cursor)));
  }

  return {
    where,
    element,
    show,
    /** Room is kept for the longest readings, or the plots would move under the pointer. */
    expectSummaries: (flags) => flags.forEach((is, i) => readings[i].classList.toggle("long", is)),
    announce: (isOn) => (where.ariaLive = element.ariaLive = isOn ? "polite" : null),
  };
}
