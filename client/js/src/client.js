// Creates and finds sessions. The calls are documented in types/index.d.ts.

/** @import * as api from "../types/index.js" */

import { randomName, sessionPath } from "./endpoint.js";
import { Refused, Unavailable } from "./errors.js";
import { Layout } from "./layout.js";
import { Link, once } from "./link.js";
import {
  only,
  queryOf,
  requireOptions,
  requireWorker,
  signalOf,
  toJson,
  withNamedBounds,
} from "./options.js";
import { requireSeparate } from "./overlap.js";
import { documentOf } from "./replies.js";
import { Session, upload } from "./session.js";

const CLEAN_UP_MS = 5000;

/** @implements {api.Client} */
export class Client {
  #link;

  /**
   * @param {api.Urls | api.ClientOptions} [url]
   * @param {api.ClientOptions} [options]
   */
  constructor(url, options) {
    const isAddress = typeof url === "string" || url instanceof URL || Array.isArray(url);
    if (!isAddress && url != null) requireOptions(url, "{ url, token }");
    if (options != null) requireOptions(options, "{ token }");
    this.#link = new Link({ ...(isAddress ? { url } : url), ...options });
    this.url = this.#link.endpoints.map((endpoint) => endpoint.url).join(",");
  }

  /** @type {(params: any, options?: api.CreateOptions) => Promise<api.Session<any>>} */
  async create(params, options = {}) {
    requireOptions(options, '{ optimizer: "adam" }');
    const { id, worker, shapes, dtype, signal, ...settings } = options;
    requireWorker(worker);
    const layout = Layout.of(params, shapes, dtype);
    if (params != null) requireSeparate(layout.writable(params));
    const body = toJson({
      id: id ?? randomName(), // With an id of our own, a resent creation makes one session.
      shapes: layout.tensors.map(({ name, shape }) => ({ name, shape })),
      dtype: layout.dtype,
      ...withNamedBounds(settings, layout.tensors),
    });
    const request = { method: "POST", path: "/sessions", headers: once("application/json"), body };
    const reply = await this.#link.send(request, signal);
    const info = documentOf(reply);
    const attachment = { worker, values: params ?? null, signal, offers: params != null };
    try {
      const session = await Session.attach(this.#link, info, attachment);
      if (params == null) session.joined = id != null && reply.status === 200;
      return session;
    } catch (error) {
      // Only this call knows the new id, so it must clean up.
      if (id == null && !(error instanceof Unavailable)) {
        await discard(new Session(this.#link, info, worker));
      }
      throw error;
    }
  }

  /** @type {(id: string, options?: api.OpenOptions<any>) => Promise<api.Session<any>>} */
  async open(id, options) {
    const { worker, values, signal } = only(options, "worker, values, signal");
    requireWorker(worker);
    const info = await this.#link.call("GET", sessionPath(id), undefined, signal);
    return Session.attach(this.#link, info, { worker, values, signal });
  }

  /** @type {(file: api.Bytes, options?: api.RestoreOptions<any>) => Promise<api.Session<any>>} */
  async restore(checkpoint, options) {
    const known = "id, replace, shards, worker, values, signal";
    const { id = randomName(), replace, shards, worker, values, signal } = only(options, known);
    requireWorker(worker);
    const request = upload(id, checkpoint, Boolean(replace), shards);
    if (replace) {
      // Asking first only saves sending the file twice.
      const asking = this.#link.call("GET", sessionPath(id), undefined, signal);
      const live = await asking.catch((error) => {
        if (!(error instanceof Refused)) throw error;
      });
      request.createdAt = live?.created_at ?? 0;
    }
    const info = documentOf(await this.#link.send(request, signal));
    return Session.attach(this.#link, info, { worker, values, signal });
  }

  /** @type {api.Client["list"]} */
  async list(options) {
    const { search, signal } = only(options, "search, signal");
    const sessions = [];
    for (let after = ""; after !== null;) {
      const path = `/sessions?${queryOf({ after, search })}`;
      const page = await this.#link.call("GET", path, undefined, signal);
      sessions.push(...page.sessions);
      after = page.next;
    }
    return sessions;
  }

  /** @type {api.Client["optimizers"]} */
  async optimizers(options) {
    return this.#link.call("GET", "/optimizers", undefined, signalOf(options));
  }

  /** @type {api.Client["schedules"]} */
  async schedules(options) {
    return this.#link.call("GET", "/schedules", undefined, signalOf(options));
  }
}

/**
 * Tries briefly to delete a session. A failure must not hide the caller's own result or error.
 * @param {Pick<api.Session, "delete">} session
 */
export async function discard(session) {
  await session.delete({ signal: AbortSignal.timeout(CLEAN_UP_MS) }).catch(() => {});
}
