// One caller's handle on a session. The calls are documented in types/index.d.ts.

/** @import * as api from "../types/index.js" */
/** @import { Link, Request } from "./link.js" */

import { SAFETENSORS } from "./bodies.js";
import { remove } from "./deleting.js";
import { randomName, sessionPath, workerPath } from "./endpoint.js";
import { Invalid, NotFound } from "./errors.js";
import { kindOf } from "./kinds.js";
import { Layout } from "./layout.js";
import { once } from "./link.js";
import {
  only,
  queryOf,
  requireOptions,
  requireWorker,
  signalOf,
  withNamedBounds,
} from "./options.js";
import { requireSeparate } from "./overlap.js";
import { Stepper } from "./stepper.js";
import { copyOf } from "./trees.js";

const EVERY_POINT = 1_000_000;

/** @implements {api.Session<any>} */
export class Session {
  joined = true;
  #link;
  #path;
  #layout;
  #stepper;
  /** That of the session to delete. `settings` may describe a later one with the same id. */
  #createdAt;

  /**
   * @param {Link} link
   * @param {api.SessionInfo} info
   * @param {string | number | null | undefined} worker
   */
  constructor(link, info, worker) {
    this.id = info.id;
    this.worker = worker == null ? null : String(worker);
    this.settings = info;
    this.#createdAt = info.created_at;
    this.#link = link;
    this.#path = sessionPath(info.id);
    this.#layout = new Layout(info.layout, info.dtype);
    this.#stepper = new Stepper(link, this.#layout, info, this.worker);
  }

  /**
   * Attaches to a described session, and makes `values` equal to its parameters.
   * @param {Link} link
   * @param {api.SessionInfo} info
   * @param {api.OpenOptions<any> & {offers?: boolean}} options With `offers`, the values become the
   *   session's parameters if it has none.
   */
  static async attach(link, info, { worker, values, signal, offers = false }) {
    const session = new Session(link, await withWorker(link, info, worker, signal), worker);
    const stepper = session.#stepper;
    if (values != null) {
      requireSeparate(session.#layout.writable(values));
      stepper.values = values;
    }
    if (offers && !info.has_params && (await stepper.put(values, true, signal))) {
      session.joined = false;
    } else if (values !== null && (offers || info.has_params)) {
      const flat = await stepper.load(signal);
      stepper.values ??= session.#layout.tree(flat, null);
    }
    return session;
  }

  get values() {
    return this.#stepper.values;
  }

  get nextStep() {
    return this.#stepper.position.step;
  }

  get isSettled() {
    return this.#stepper.isSettled;
  }

  /** @type {api.Session["step"]} */
  step(gradient, options = {}) {
    return this.#stepper.alone(() => this.#stepper.step(gradient, options));
  }

  /** @type {api.Session["settle"]} */
  async settle(options) {
    const signal = signalOf(options);
    return this.#stepper.alone(() => this.#stepper.settle(signal));
  }

  /** @type {api.Session["params"]} */
  async params(options = {}) {
    const given = typeof options === "string" ? { view: options } : options;
    const { view, signal } = only(given, "view, signal");
    return this.#layout.tree((await this.#stepper.fetch(view, signal)).flat, this.values);
  }

  /** @type {api.Session["load"]} */
  async load(options) {
    const signal = signalOf(options);
    const flat = await this.#stepper.alone(() => this.#stepper.load(signal));
    return this.values ?? this.#layout.tree(flat, null);
  }

  /** @type {api.Session["setParams"]} */
  async setParams(params = this.values, options = undefined) {
    const signal = signalOf(options);
    await this.#stepper.alone(() => this.#stepper.put(params, false, signal));
  }

  /** @type {api.Session["patch"]} */
  async patch(options) {
    requireOptions(options, "{ optimizer: { lr: 0.1 } }");
    const { signal, ...settings } = options;
    const changes = withNamedBounds(settings, this.#layout.tensors);
    return this.#note(await this.#change("PATCH", "", changes, signal));
  }

  /** @type {api.Session["info"]} */
  async info(options) {
    const signal = signalOf(options);
    return this.#note(await this.#link.call("GET", this.#path, undefined, signal));
  }

  /** @type {api.Session["metric"]} */
  async metric(value, options) {
    const { name, report, signal } = only(options, "name, report, signal");
    return this.#change("POST", "/metric", { value, name, report }, signal);
  }

  /** @type {api.Session["history"]} */
  async history(options) {
    const known = "first, last, points, signal";
    const { first, last, points = EVERY_POINT, signal } = only(options, known);
    const path = `${this.#path}/history?${queryOf({ first, last, points })}`;
    return (await this.#link.call("GET", path, undefined, signal)).points;
  }

  /** @type {api.Session["checkpoint"]} */
  async checkpoint(options) {
    const signal = signalOf(options);
    const request = { method: "GET", path: `${this.#path}/checkpoint` };
    return (await this.#link.send(request, signal)).bytes;
  }

  /** @type {api.Session["restore"]} */
  async restore(checkpoint, options) {
    const signal = signalOf(options);
    const stepper = this.#stepper;
    return stepper.alone(async () => {
      const info = this.#note(await stepper.replace(upload(this.id, checkpoint, true), signal));
      this.#createdAt = info.created_at;
      if (info.has_params) await stepper.load(signal);
      else stepper.move(info);
    });
  }

  /** @type {api.Session["fork"]} */
  async fork(options = {}) {
    requireOptions(options, '{ id: "copy" }');
    let { id = randomName(), worker, signal, ...settings } = options;
    requireWorker(worker);
    const changes = { id, ...withNamedBounds(settings, this.#layout.tensors) };
    const info = await this.#link.call("POST", `${this.#path}/fork`, changes, signal);
    worker ??= info.workers ? (this.worker ?? undefined) : undefined;
    return Session.attach(this.#link, info, { worker, values: copyOf(this.values), signal });
  }

  /** @type {api.Session["leave"]} */
  async leave(worker = this.worker ?? undefined, options = undefined) {
    const signal = signalOf(options);
    requireWorker(worker);
    if (worker == null) {
      throw new Invalid("This caller is not a worker. Name the worker that is to leave.");
    }
    /** @type {Request} */
    const request = { method: "DELETE", path: workerPath(this.id, `${worker}`), headers: once() };
    request.createdAt = this.settings.created_at;
    await this.#link.send(request, signal).catch((error) => {
      // After a resend, the first attempt may have worked before the session was deleted.
      if (!(error instanceof NotFound) || request.attempts === 1) throw error;
    });
  }

  /** @type {api.Session["delete"]} */
  async delete(options) {
    const signal = signalOf(options);
    const { stamp } = this.#stepper.position;
    await remove(this.#link, this.#path, this.#createdAt, stamp, signal);
  }

  /** @type {api.Session["createToken"]} */
  async createToken(role, options) {
    const { worker, ttl_seconds, signal } = only(options, "worker, ttl_seconds, signal");
    requireWorker(worker);
    return this.#change("POST", "/tokens", { role, worker, ttl_seconds }, signal);
  }

  /** @type {api.Session["tokens"]} */
  async tokens(options) {
    const signal = signalOf(options);
    return (await this.#link.call("GET", `${this.#path}/tokens`, undefined, signal)).tokens;
  }

  /** @type {api.Session["revokeToken"]} */
  async revokeToken(id, options) {
    const signal = signalOf(options);
    if (typeof id !== "string") {
      throw new Invalid(`Give the token's \`id\` or its \`token\`, not ${kindOf(id)}.`);
    }
    const path = `${this.#path}/tokens/${encodeURIComponent(id)}`;
    await this.#link.send({ method: "DELETE", path, headers: once() }, signal);
  }

  /**
   * @param {string} method
   * @param {string} route
   * @param {object} document
   * @param {AbortSignal | undefined} signal
   */
  #change(method, route, document, signal) {
    return this.#link.call(method, this.#path + route, document, signal, this.settings.created_at);
  }

  /** @param {api.SessionInfo} info */
  #note(info) {
    if (info.stamp === this.#stepper.position.stamp) this.#createdAt = info.created_at;
    this.#stepper.configure(info);
    return (this.settings = info);
  }
}

/**
 * The request that makes a session from a checkpoint.
 * @param {string} id
 * @param {unknown} checkpoint
 * @param {boolean} replace
 * @param {number} [shards]
 * @returns {Request}
 */
export function upload(id, checkpoint, replace, shards) {
  if (!(checkpoint instanceof ArrayBuffer || checkpoint instanceof Uint8Array)) {
    throw new Invalid(`A checkpoint is a Uint8Array or an ArrayBuffer, not ${kindOf(checkpoint)}.`);
  }
  const query = queryOf({ replace: replace ? "true" : null, shards });
  const path = `${sessionPath(id)}/checkpoint${query && "?"}${query}`;
  // Copied, so that a resend has the same bytes whatever the caller does with its own.
  const body = new Uint8Array(checkpoint instanceof ArrayBuffer ? checkpoint.slice(0) : checkpoint);
  return { method: "PUT", path, headers: once(SAFETENSORS), body };
}

/**
 * If a worker has left, puts `worker` in its place. Gives the up-to-date description.
 * @param {Link} link
 * @param {api.SessionInfo} info
 * @param {string | number | null | undefined} worker
 * @param {AbortSignal | undefined} signal
 * @returns {Promise<api.SessionInfo>}
 */
async function withWorker(link, info, worker, signal) {
  if (worker == null || !info.roster?.members.some(({ state }) => state === "left")) return info;
  const path = workerPath(info.id, `${worker}`);
  await link.send({ method: "PUT", path, headers: once(), createdAt: info.created_at }, signal);
  return link.call("GET", sessionPath(info.id), undefined, signal);
}
