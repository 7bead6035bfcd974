// Reads a reply as JSON, as the fields beside a binary body, or as an error.

import * as errors from "./errors.js";

/** @typedef {{status: number, headers: Headers, bytes: Uint8Array<ArrayBuffer>}} Reply */

const TYPE_PREFIX = "urn:gradwire:";
const HEADER_PREFIX = "gradwire-";
const ERRORS = new Map(Object.values(errors).map((kind) => [kind.code, kind]));
const FLAGS = new Set(["applied", "restarted", "done", "converged"]);
const NUMBERS = new Set("step staleness replaced_at lr grad_norm damping loss epsilon".split(" "));
/** @type {Record<string, string>} */
const INFINITIES = { inf: "Infinity", "-inf": "-Infinity" };

/**
 * @param {Reply} reply
 * @returns {any}
 */
export function documentOf(reply) {
  try {
    return JSON.parse(new TextDecoder().decode(reply.bytes));
  } catch {
    throw foreignError(reply);
  }
}

/**
 * The fields beside a binary body: `gradwire-grad-norm` becomes `grad_norm`, and so on.
 * @param {Reply} reply
 */
export function fieldsOf(reply) {
  /** @type {Record<string, any>} */
  const fields = {};
  for (const [header, text] of reply.headers) {
    if (!header.startsWith(HEADER_PREFIX)) continue;
    const name = header.slice(HEADER_PREFIX.length).replaceAll("-", "_");
    if (FLAGS.has(name)) fields[name] = text === "true";
    else if (NUMBERS.has(name)) fields[name] = Number(INFINITIES[text] ?? text);
    else fields[name] = name === "reason" ? decodeURIComponent(text) : text;
  }
  if (!("stamp" in fields)) {
    throw new errors.Refused(
      "The reply has no Gradwire-Stamp header. A proxy must pass on every Gradwire-* header.",
      { facts: { from_proxy: true } },
    );
  }
  return fields;
}

/**
 * The error for a reply that is not a success.
 * @param {Reply} reply
 */
export function errorOf(reply) {
  const error = ownError(reply) ?? foreignError(reply);
  const seconds = retryAfter(reply.headers);
  if (seconds > 0) error.facts.retry_after = seconds;
  return error;
}

/**
 * Gateways send problems too, but theirs say nothing about what the service did.
 * @param {Reply} reply
 */
function ownError(reply) {
  try {
    const { type, title, status, detail, ...facts } = documentOf(reply);
    if (!type.startsWith(TYPE_PREFIX)) return undefined;
    const code = type.slice(TYPE_PREFIX.length);
    const kind = ERRORS.get(code) ?? (mayPass(reply.status) ? errors.Unavailable : errors.Refused);
    return new kind(detail, { status: reply.status, code, facts });
  } catch {
    return undefined;
  }
}

/** @param {Reply} reply */
function foreignError({ status, headers, bytes }) {
  const excerpt = JSON.stringify(new TextDecoder().decode(bytes.subarray(0, 100)));
  let [kind, advice] = [errors.Refused, `Check the URL. It said ${excerpt}.`];
  if (mayPass(status)) {
    [kind, advice] = [errors.Unreachable, "Check that the service behind it is running."];
  } else if (status === 413) {
    [kind, advice] = [errors.TooLarge, "Raise its limit on the size of a body."];
  } else if (status === 0 || headers.has("location")) {
    // A browser hides a redirect's status and target.
    advice = `Use the URL that it redirects to: ${headers.get("location") ?? "it is hidden"}.`;
  }
  const answer = status || "with a redirect";
  return new kind(`A proxy or another server answered ${answer} in place of Gradwire. ${advice}`, {
    status,
    facts: { from_proxy: true },
  });
}

/** @param {number} status */
function mayPass(status) {
  return status === 408 || status === 429 || status >= 500;
}

/**
 * In seconds, or NaN. A date is measured from the reply's own, since clocks differ.
 * @param {Headers} headers
 */
function retryAfter(headers) {
  const text = headers.get("retry-after") ?? "";
  if (/^\d+$/.test(text)) return Number(text);
  return (Date.parse(text) - (Date.parse(headers.get("date") ?? "") || Date.now())) / 1000;
}
