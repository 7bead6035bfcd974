// A client's way to its service, and what it does when a request fails.

/** @import { ClientOptions } from "../types/index.js" */
/** @import { Endpoint } from "./endpoint.js" */
/** @import { Reply } from "./replies.js" */

import { endpointsOf, randomName } from "./endpoint.js";
import {
  GradwireError,
  Invalid,
  NotFound,
  Refused,
  Unreachable,
  WorkersMissing,
} from "./errors.js";
import { exchange, sleep } from "./exchange.js";
import { refuseOthers, toJson } from "./options.js";
import { documentOf, errorOf } from "./replies.js";

/**
 * @typedef {object} Request
 * @property {string} method
 * @property {string} path Under /v1, with any query.
 * @property {Record<string, string>} [headers]
 * @property {string | Uint8Array<ArrayBuffer>} [body]
 * @property {number} [waitSeconds] How long the service may hold it for other workers.
 * @property {number} [createdAt] That of the session to change, or 0 for a free id. A copy of the
 *   request that a paused replica serves later then spares a later session.
 * @property {number} [attempts] How often it has been sent. The link counts.
 */

const FIRST_PAUSE_SECONDS = 0.02;
const LONGEST_PAUSE_SECONDS = 2;
const MAX_TIMEOUT_SCALE = 16;

/**
 * Sends each request until it is answered, is refused, or has failed for too long. With several
 * URLs, it stays with one until that fails, and then goes on to the next.
 */
export class Link {
  #fetch;
  #timeout;
  #patience;
  #firstPatience;
  #hasAnswered = false;

  /** @param {ClientOptions} options */
  constructor({ url, token, fetch, ...times }) {
    const { timeoutSeconds = 60, patienceSeconds = 120, firstPatienceSeconds, ...others } = times;
    refuseOthers(
      others,
      "url, token, fetch, timeoutSeconds, patienceSeconds, firstPatienceSeconds",
    );
    this.endpoints = endpointsOf(url, token);
    this.endpoint = this.endpoints[0];
    this.#fetch = fetch;
    this.#timeout = timeoutSeconds;
    this.#patience = patienceSeconds;
    this.#firstPatience = firstPatienceSeconds ?? Math.min(patienceSeconds, 3);
    if (!(this.#timeout > 0 && this.#patience >= 0 && this.#firstPatience >= 0)) {
      throw new Invalid("The timeout must be a number above 0, and a patience at least 0.");
    }
  }

  /**
   * A request and a reply in JSON. A request with a document takes effect once.
   * @param {string} method
   * @param {string} path
   * @param {object | undefined} document
   * @param {AbortSignal | undefined} signal
   * @param {number} [createdAt]
   */
  async call(method, path, document, signal, createdAt) {
    const content = document && { headers: once("application/json"), body: toJson(document) };
    return documentOf(await this.send({ method, path, createdAt, ...content }, signal));
  }

  /**
   * While its caller waits, a request is for whichever session has the id.
   * @param {Request} request
   * @param {AbortSignal | undefined} signal
   */
  async send(request, signal) {
    for (let aim = request.createdAt; ;) {
      if (aim != null) request.headers = { ...request.headers, "gradwire-created-at": `${aim}` };
      try {
        return await this.resend((attempt) => attempt(request), signal, request.waitSeconds);
      } catch (error) {
        const found = error instanceof NotFound ? error.facts.created_at : undefined;
        if (aim == null || found == null || found === aim) throw error;
        aim = found;
      }
    }
  }

  /**
   * Repeats `action`, which makes its requests through the function that it is given.
   * @template T
   * @param {(attempt: (request: Request) => Promise<Reply>) => Promise<T>} action
   * @param {AbortSignal | undefined} signal
   * @returns {Promise<T>}
   */
  async resend(action, signal, waitSeconds = 0) {
    let [longestPause, timeoutScale, failingSince] = [FIRST_PAUSE_SECONDS, 1, Infinity];
    let hasTimedOut = false;
    const [tried, justFailed] = [new Set(), new Set()];
    for (;;) {
      const [began, { endpoint, endpoints }] = [now(), this];
      try {
        return await action((request) => this.#attempt(endpoint, request, timeoutScale, signal));
      } catch (error) {
        if (!(error instanceof GradwireError) || error instanceof Refused) throw error;
        hasTimedOut ||= isTimeout(error.cause);
        if (endpoints.length > 1 && isReplicasFault(error)) {
          tried.add(endpoint.url);
          // Another call may have moved on already.
          if (this.endpoint === endpoint) {
            this.endpoint = endpoints[(endpoints.indexOf(endpoint) + 1) % endpoints.length];
          }
          if (!justFailed.add(endpoint).has(this.endpoint)) continue;
          justFailed.clear();
          error.message += ` It was tried at ${[...tried].join(", ")}.`;
        }
        // Or a service that is only slow would be cut off at the same point every time.
        if (hasTimedOut) timeoutScale = Math.min(2 * timeoutScale, MAX_TIMEOUT_SCALE);
        hasTimedOut = false;
        // Node and browsers hang up after five minutes, and proxies sooner. A worker may have to
        // wait longer, so that time is not held against the service.
        const waited = error instanceof WorkersMissing ? 0 : Math.min(now() - began, waitSeconds);
        waitSeconds -= waited;
        failingSince = Math.min(failingSince + waited, now());
        // Jitter keeps workers from all coming back at the same instant.
        const pause = longestPause * (0.5 + Math.random() / 2) + (error.facts.retry_after ?? 0);
        const patience = this.#hasAnswered ? this.#patience : this.#firstPatience;
        if (now() - failingSince + pause >= patience) throw error;
        await sleep(pause, signal);
        longestPause = Math.min(2 * longestPause, LONGEST_PAUSE_SECONDS);
      }
    }
  }

  /**
   * @param {Endpoint} endpoint
   * @param {Request} request
   * @param {number} timeoutScale
   * @param {AbortSignal | undefined} signal
   */
  async #attempt(endpoint, request, timeoutScale, signal) {
    signal?.throwIfAborted();
    const { method, path, headers, body, waitSeconds = 0 } = request;
    const { url, headers: always } = endpoint;
    /** @type {RequestInit} */
    const init = { method, headers: { ...always, ...headers }, body, ...redirectPolicy(request) };
    const seconds = timeoutScale * this.#timeout + waitSeconds;
    request.attempts = (request.attempts ?? 0) + 1;
    let reply;
    try {
      reply = await exchange(this.#fetch ?? fetch, `${url}/v1${path}`, init, seconds, signal);
    } catch (cause) {
      signal?.throwIfAborted();
      throw this.#unreachable(endpoint, cause);
    }
    const error = reply.status >= 200 && reply.status < 300 ? undefined : errorOf(reply);
    this.#hasAnswered ||= !error?.facts.from_proxy;
    if (error) throw error;
    return reply;
  }

  /**
   * @param {Endpoint} endpoint
   * @param {any} cause
   */
  #unreachable({ url, foreignPage }, cause) {
    let advice = "Check that the service is still running.";
    if (!this.#hasAnswered) {
      // A page cannot tell a service that is down from one that refuses its origin.
      advice = foreignPage
        ? `Start it with \`gradwire serve --cors-origins ${foreignPage}\`, or give its url.`
        : "Start it with `gradwire serve`, or give its address as url or GRADWIRE_URL.";
    }
    const detail = cause?.cause?.message || cause?.cause?.code || cause?.message;
    return new Unreachable(`No reply from Gradwire at ${url} (${detail}). ${advice}`, { cause });
  }
}

/**
 * The headers of a request that takes effect once, however often it is sent.
 * @param {string} [contentType]
 * @returns {Record<string, string>}
 */
export function once(contentType) {
  return { "idempotency-key": randomName(), ...(contentType && { "content-type": contentType }) };
}

/**
 * No redirect is followed, since that would turn a POST into a GET. "manual" lets an error name the
 * target, but makes `fetch` keep a second copy of the body, which is too slow for tensors.
 * @param {Request} request
 * @returns {RequestInit}
 */
function redirectPolicy({ body }) {
  return body instanceof Uint8Array ? { redirect: "error", window: null } : { redirect: "manual" };
}

/**
 * Whether another replica might do better. Missing workers and a full store have their own codes.
 * @param {GradwireError} error
 */
function isReplicasFault(error) {
  return error instanceof Unreachable || error.code === "unavailable";
}

/** @param {unknown} cause */
function isTimeout(cause) {
  return cause instanceof DOMException && cause.name === "TimeoutError";
}

function now() {
  return performance.now() / 1000;
}
