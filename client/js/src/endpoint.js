// The service's addresses and the caller's token, checked, with defaults from Node's environment.

/** @import { Urls } from "../types/index.js" */

import { Invalid } from "./errors.js";
import { kindOf } from "./kinds.js";

const DEFAULT_URL = "http://127.0.0.1:8000";
const OWNER_PREFIX = /\/owners\/[^/]+$/;
const host = /** @type {{process?: {env?: Record<string, string>}, origin?: string}} */ (
  globalThis
);

/**
 * An endpoint for each distinct URL, in sorted order, so that all callers start at the same one.
 * @param {Urls | undefined} urls
 * @param {string | undefined} token
 */
export function endpointsOf(urls, token) {
  if (token != null && typeof token !== "string") {
    throw new Invalid(
      `The token must be a string, not ${kindOf(token)}. Of createToken's reply, give \`token\`.`,
    );
  }
  // An array's string has commas too.
  const texts = String(urls || host.process?.env?.GRADWIRE_URL || DEFAULT_URL).split(",");
  const all = texts.filter((text) => text.trim()).map((text) => new Endpoint(text, token));
  if (!all.length) throw new Invalid("The list of the service's URLs is empty.");
  if (new Set(all.map(({ url }) => url.match(OWNER_PREFIX)?.[0])).size > 1) {
    throw new Invalid(
      "The service's URLs lead to different owners' sessions. End each with the same /owners/NAME.",
    );
  }
  const distinct = new Map(all.map((endpoint) => [endpoint.url, endpoint]));
  return [...distinct.values()].sort((a, b) => (a.url < b.url ? -1 : 1));
}

export class Endpoint {
  /**
   * @param {string} url
   * @param {string | undefined} token
   */
  constructor(url, token) {
    const parsed = parse(url.trim());
    this.url = parsed.origin + parsed.pathname.replace(/(\/v1)?\/*$/, "");
    /** The origin of the page that calls, if that is not the service's own. */
    this.foreignPage = host.origin === parsed.origin ? undefined : host.origin;
    const secret = (token ?? host.process?.env?.GRADWIRE_TOKEN ?? "").trim();
    if (/[^ -~]/.test(secret)) {
      throw new Invalid("The token holds a line break or a character that is not ASCII.");
    }
    /** @type {Record<string, string>} */
    this.headers = secret ? { authorization: `Bearer ${secret}` } : {};
  }
}

/** @param {string} text */
function parse(text) {
  const advice = `Write it as in ${DEFAULT_URL}.`;
  let url;
  try {
    // A page may give a path on its own origin.
    if (text.startsWith("/")) url = new URL(text, host.origin);
    else url = new URL(text.includes("://") ? text : `http://${text}`);
  } catch {
    throw new Invalid(`The service's URL is not valid. ${advice}`);
  }
  if (url.username || url.password) {
    throw new Invalid("The service's URL holds a user name. Pass the secret as `token`.");
  }
  if (!/^https?:$/.test(url.protocol) || url.search) {
    throw new Invalid(`The service's URL needs http or https, and no query. ${advice}`);
  }
  return url;
}

/** @param {string} id */
export function sessionPath(id) {
  return `/sessions/${segment("A session's id", id)}`;
}

/**
 * @param {string} id
 * @param {string} worker
 */
export function workerPath(id, worker) {
  return `${sessionPath(id)}/workers/${segment("A worker's name", worker, true)}`;
}

/**
 * Refuses what would lead to another route even when escaped.
 * @param {string} what
 * @param {unknown} name
 */
function segment(what, name, allowsSlash = false) {
  const text = String(name ?? "");
  if (/^\.{0,2}$/.test(text) || (!allowsSlash && text.includes("/"))) {
    throw new Invalid(`${what} cannot be ${JSON.stringify(name)}.`);
  }
  return encodeURIComponent(text);
}

/** For ids and idempotency keys. Pages on plain HTTP have no `crypto.randomUUID`. */
export function randomName() {
  const bytes = crypto.getRandomValues(new Uint8Array(16));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}
