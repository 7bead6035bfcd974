// A session's settings and tensors.

import { card, h, setChildren, setText } from "../dom.js";
import * as format from "../format.js";
import { liveTable } from "../table.js";

const SETTINGS = [
  "optimizer",
  "schedule",
  "groups",
  "clip",
  "privacy",
  "bounds",
  "stop",
  "workers",
  "accumulate",
  "reduce",
  "ema",
  "dtype",
  "wire",
  "shards",
  "ttl_seconds",
];
const [FIRST_TENSORS, MOST_TENSORS] = [8, 200];

const isObject = (value) => typeof value === "object";
const present = (entries) => entries.filter(([, value]) => value != null);

/** The settings that are in force, as `[name, value]`, with an entry for each group. */
function settingsOf(session) {
  const groups = session.groups.map((group, place) => [`groups.${place}`, group]);
  const shown = { ...session, shards: session.slices && session.shards };
  return present(SETTINGS.flatMap((key) => (key === "groups" ? groups : [[key, shown[key]]])));
}

/** The same as a map from paths, such as "optimizer.lr", to text. */
export function flatSettings(session) {
  const pairs = settingsOf(session).flatMap(([name, value]) =>
    isObject(value)
      ? present(Object.entries(value)).map(([key, option]) => [`${name}.${key}`, option])
      : [[name, value]],
  );
  return new Map(pairs.map(([path, value]) => [path, format.setting(value)]));
}

export function settingsCard() {
  const list = h("dl", { class: "settings" });
  const entry = ([name, value]) => [h("dt", {}, name), h("dd", {}, describe(value))];
  return {
    element: card("Settings", list),
    update: (session) => setChildren(list, settingsOf(session).flatMap(entry)),
  };
}

function describe(value) {
  if (!isObject(value)) return format.setting(value);
  const { name, ...options } = value;
  const chip = ([key, option]) =>
    h("code", {}, h("span", { class: "muted" }, `${key} `), format.setting(option));
  return [name && h("strong", {}, name), ...present(Object.entries(options)).map(chip)];
}

const valuesIn = ({ shape }) => shape.reduce((product, length) => product * length, 1);

const TENSOR_COLUMNS = [
  { title: "Name", class: "name", cell: (tensor) => tensor.name },
  { title: "Shape", class: "number", cell: (tensor) => tensor.shape.join(" × ") || "scalar" },
  { title: "Values", class: "number", cell: (tensor) => format.count(valuesIn(tensor)) },
];

export function tensorsCard() {
  const summary = h("p", { class: "muted" });
  const table = liveTable("Tensors", TENSOR_COLUMNS, (tensor) => tensor.name, FIRST_TENSORS);
  const element = card("Tensors", summary, table.element);
  element.classList.add("tensors");

  function update({ layout, has_params, slices }) {
    const total = format.plural(layout.length, "tensor");
    const extent = layout.length > MOST_TENSORS ? `The first ${MOST_TENSORS} of ${total}` : total;
    const cut = slices ? ` in ${format.plural(slices.length, "slice")}` : "";
    const held = has_params ? "the weights" : "no weights";
    setText(summary, `${extent}${cut} · the service holds ${held}`);
    table.update(layout.slice(0, MOST_TENSORS));
  }

  return { element, update };
}
