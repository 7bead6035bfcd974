// Which tensors the session's learning rate reaches. A group may have a rate of its own.

const PATTERN_PARTS = /\[(!?)(\]?[^\]]*)\]|./gsu;
const WILDCARDS = { "*": ".*", "?": "." };

const hasOwnRate = (group) => group.lr != null || group.name != null || group.average;

export const someGroupHasOwnRate = ({ groups }) => groups.some(hasOwnRate);

/** A tensor belongs to the first group that has its name, or a pattern that fits it. */
export function everyTensorHasOwnRate({ groups, layout }) {
  if (!groups.some(hasOwnRate)) return false;
  const names = new Set(layout.map(({ name }) => name));
  const takers = groups.map(({ match }) => {
    const exact = new Set(match.filter((text) => names.has(text)));
    const patterns = match.filter((text) => !exact.has(text)).map(regExpOf);
    return (name) => exact.has(name) || patterns.some((pattern) => pattern.test(name));
  });
  return layout.every(({ name }) => {
    const group = groups[takers.findIndex((takes) => takes(name))];
    return group && hasOwnRate(group);
  });
}

const literal = (character) => `\\u{${character.codePointAt(0).toString(16)}}`;

/** The inside of a pattern's brackets. A range that runs backwards holds nothing. */
const rangesOf = (members) =>
  members.replace(/(.)(?:-(.))?/gsu, (_, low, high = low) =>
    low <= high ? `${literal(low)}-${literal(high)}` : "",
  );

/** Patterns are those of Python's `fnmatch`. */
function regExpOf(pattern) {
  const source = pattern.replace(PATTERN_PARTS, (part, not, members) =>
    members
      ? `[${not && "^"}${rangesOf(members)}]`
      : (WILDCARDS[part] ?? [...part].map(literal).join("")),
  );
  return new RegExp(`^${source}$`, "su");
}
