// Keeps the caller's parameters equal to the session's, through any failure or interruption.

/** @import { Floats, SessionInfo, StepOptions, StepReply } from "../types/index.js" */
/** @import { Body } from "./bodies.js" */
/** @import { Layout } from "./layout.js" */
/** @import { Link, Request } from "./link.js" */
/** @import { Reply } from "./replies.js" */

import { Bodies } from "./bodies.js";
import { sessionPath } from "./endpoint.js";
import { Conflict, Forbidden, Invalid, Refused, TooLarge, Unauthorized } from "./errors.js";
import { once } from "./link.js";
import { requireOptions, toQuery } from "./options.js";
import { documentOf, fieldsOf } from "./replies.js";

/** @typedef {Request & {body: Uint8Array<ArrayBuffer>}} StepRequest */
/** @typedef {AbortSignal | undefined} Signal */

const LONGEST_WAIT_SECONDS = 86_400;
const BUSY =
  "This session is in the middle of another call that changes its parameters. " +
  "Await that first, or give each worker a session of its own.";
const UNSURE =
  "The last setParams or restore failed, so your parameters may differ from the session's. " +
  "Repeat it, or call load().";
const DISPLACED =
  "An interrupted step was finished in this one's place. Compute the next gradient from there.";

/**
 * Applies each gradient exactly once, and only at the parameters that it was computed for.
 *
 * A step that is interrupted is kept with its own copy of the gradient, and the next call finishes
 * it. The caller's arrays and `position` change together, and only once a whole reply is in.
 */
export class Stepper {
  /** @type {any} The caller's parameters, or null if it adds the deltas itself. */
  values = null;
  #link;
  #path;
  #layout;
  #bodies;
  #worker;
  #waitSeconds = 0;
  #createdAt = 0;
  /** @type {StepRequest | undefined} A step that the service may have applied. */
  #unanswered;
  #isBusy = false;
  #isUnsure = false;

  /**
   * @param {Link} link
   * @param {Layout} layout
   * @param {SessionInfo} info
   * @param {string | null} worker
   */
  constructor(link, layout, info, worker) {
    this.#link = link;
    this.#path = sessionPath(info.id);
    this.#layout = layout;
    this.#bodies = new Bodies(layout, info);
    this.#worker = worker === null ? "" : `&worker=${encodeURIComponent(worker)}`;
    this.position = { step: info.step, stamp: info.stamp };
    this.configure(info);
  }

  get isSettled() {
    return !this.#unanswered;
  }

  /** @param {SessionInfo} info */
  configure({ workers, created_at }) {
    this.#createdAt = created_at;
    const wait = (workers?.timeout_seconds ?? LONGEST_WAIT_SECONDS) + (workers?.grace_seconds ?? 0);
    this.#waitSeconds = workers ? Math.min(wait, LONGEST_WAIT_SECONDS) : 0;
  }

  /**
   * Runs a call that moves the parameters. Two are not queued, since the second's gradient would
   * belong to parameters that the first has changed.
   * @template T
   * @param {() => Promise<T>} action
   */
  async alone(action) {
    if (this.#isBusy) throw new Conflict(BUSY);
    this.#isBusy = true;
    try {
      return await action();
    } finally {
      this.#isBusy = false;
    }
  }

  /**
   * @param {unknown} gradient
   * @param {StepOptions} options
   * @returns {Promise<StepReply>}
   */
  async step(gradient, options) {
    requireOptions(options, "{ loss }");
    const { hessian, signal, ...fields } = options;
    if (this.#isUnsure) throw new Conflict(UNSURE);
    // All is copied before the first await, so the caller may reuse its buffers at once.
    const query = toQuery(fields);
    const body = this.#bodies.encode(this.#layout.leaves(gradient, "The gradient"), hessian);
    const earlier = this.#unanswered;
    const finished = earlier && (await this.settle(signal));
    if (!earlier || !finished) return this.#send(this.#request(body, query), signal);
    if (areEqual(earlier.body, body.bytes)) return finished;
    return Object.assign(finished, { applied: false, reason: finished.reason ?? DISPLACED });
  }

  /**
   * Finishes the interrupted step. Gives null if there is none, or if its gradient is refused.
   * @param {Signal} signal
   */
  async settle(signal) {
    try {
      return this.#unanswered ? await this.#send(this.#unanswered, signal) : null;
    } catch (error) {
      if (!this.#unanswered && (error instanceof Invalid || error instanceof TooLarge)) return null;
      throw error;
    }
  }

  /**
   * The service's parameters, with the fields beside them.
   * @param {string | undefined} view
   * @param {Signal} signal
   */
  async fetch(view, signal) {
    const path = `${this.#path}/params${view ? `?view=${encodeURIComponent(view)}` : ""}`;
    const request = { method: "GET", path, headers: { accept: this.#bodies.type } };
    return this.#tensorsFrom(request, signal);
  }

  /**
   * Reads the reply within the attempt, so that one that was cut short is asked for again.
   * @param {Request} request
   * @param {Signal} signal
   */
  #tensorsFrom(request, signal) {
    /** @param {Reply} reply */
    const read = (reply) => ({ fields: fieldsOf(reply), flat: this.#bodies.decode(reply) });
    return this.#link.resend((attempt) => attempt(request).then(read), signal, request.waitSeconds);
  }

  /**
   * Takes the service's parameters, and goes on from them.
   * @param {Signal} signal
   */
  async load(signal) {
    // A lone caller's interrupted step must not arrive after the download. A worker's does no harm
    // then, and to finish it could take a whole round.
    if (!this.#waitSeconds) {
      await this.settle(signal).catch((error) => {
        if (!(error instanceof Conflict)) throw error; // The download resolves a conflict.
      });
    }
    const { fields, flat } = await this.fetch(undefined, signal);
    this.move(fields, flat);
    return flat;
  }

  /**
   * Uploads parameters. False if they are `initial` and the session has some already.
   * @param {unknown} params
   * @param {boolean} initial
   * @param {Signal} signal
   * @returns {Promise<boolean>}
   */
  async put(params, initial, signal) {
    const flat = this.#layout.gather(this.#layout.leaves(params, "The parameters"));
    const whole = this.#layout.leaves(this.#layout.tree(flat, null), "The parameters");
    const { type, bytes } = this.#bodies.encode(whole);
    const path = `${this.#path}/params${initial ? "?initial=true" : ""}`;
    this.#isUnsure ||= params === this.values;
    const reply = await this.replace(
      { method: "PUT", path, headers: once(type), body: bytes },
      signal,
    );
    if (reply.applied) this.move(reply, flat);
    return reply.applied || !initial;
  }

  /**
   * Sends a request that replaces the service's parameters. No step is taken until the caller's
   * have followed, unless the request is known to have changed nothing.
   * @param {Request} request
   * @param {Signal} signal
   */
  async replace(request, signal) {
    const wasUnsure = this.#isUnsure;
    this.#isUnsure = true;
    request.createdAt = this.#createdAt;
    try {
      const reply = documentOf(await this.#link.send(request, signal));
      this.#unanswered = undefined;
      return reply;
    } catch (error) {
      if (changedNothing(request, error)) this.#isUnsure = wasUnsure;
      throw error;
    }
  }

  /**
   * @param {Body} body
   * @param {string} options
   * @returns {StepRequest}
   */
  #request({ type, bytes }, options) {
    const { step, stamp } = this.position;
    const fields = `step=${step}&stamp=${encodeURIComponent(stamp)}${this.#worker}${options}`;
    // From another origin, each new URL would cost a preflight.
    const isInHeader = Boolean(this.#link.endpoint.foreignPage);
    return {
      method: "POST",
      path: `${this.#path}/step?${isInHeader ? "fields=header" : fields}`,
      headers: {
        "content-type": type,
        accept: type,
        ...(isInHeader && { "gradwire-fields": fields }),
      },
      body: bytes,
    };
  }

  /**
   * @param {StepRequest} request
   * @param {Signal} signal
   * @returns {Promise<StepReply>}
   */
  async #send(request, signal) {
    const [layout, { values }] = [this.#layout, this];
    if (values) layout.writable(values);
    request.waitSeconds = this.#waitSeconds;
    this.#unanswered = request;
    const reply = await this.#tensorsFrom(request, signal).catch((error) => {
      if (changedNothing(request, error)) this.#unanswered = undefined;
      throw error;
    });
    const { body, settings, skip, wire, exact, ...fields } = reply.fields;
    const { flat } = reply;
    this.move(fields, flat, body === "deltas");
    const result = { done: false, converged: false, ...fields, replaced: body === "params" };
    return /** @type {StepReply} */ (
      values ? result : { ...result, [body]: layout.tree(flat, null) }
    );
  }

  /**
   * @param {Record<string, any>} fields
   * @param {Floats} [flat]
   */
  move({ step, stamp }, flat, adds = false) {
    if (this.values && flat) this.#layout.write(this.#layout.writable(this.values), flat, adds);
    this.position = { step, stamp };
    this.#unanswered = undefined;
    this.#isUnsure = false;
  }
}

/**
 * Whether this error proves that no attempt at the request took effect. A refusal by a proxy, or
 * of the token, says nothing about earlier attempts.
 * @param {Request} request
 * @param {unknown} error
 */
function changedNothing({ attempts = 0 }, error) {
  if (!(error instanceof Refused)) return attempts === 0;
  const isAtTheDoor = error instanceof Unauthorized || error instanceof Forbidden;
  return attempts <= 1 || !(isAtTheDoor || error.facts.from_proxy);
}

/** @type {(first: Uint8Array, second: Uint8Array) => boolean} */
function areEqual(first, second) {
  return first.length === second.length && first.every((byte, index) => byte === second[index]);
}
