// Minimizes a function with a solver of the service. It is documented in types/minimize.d.ts.

/** @import * as api from "../types/index.js" */

import { Client, discard } from "./client.js";
import { Invalid } from "./errors.js";
import { isList, kindOf } from "./kinds.js";
import { requireOptions } from "./options.js";
import { sizeOf } from "./tensors.js";
import { copyOf, leavesOf, mapLeaves, requireTree } from "./trees.js";

/** @typedef {{loss: number, gradient: any, hessian?: any}} Evaluation */

const TTL_SECONDS = 7 * 86_400; // A process that is killed cannot delete its session.

/**
 * @param {api.Objective<any>} objective
 * @param {any} x0
 * @param {api.MinimizeOptions<any>} [options]
 * @returns {Promise<api.Minimum<any>>}
 */
export async function minimize(objective, x0, options = {}) {
  requireOptions(options, "{ gtol: 1e-8 }");
  const { client, url, token, onStep, signal, ...rest } = options;
  if (client && (url ?? token) != null) {
    throw new Invalid("Give either `client`, or `url` and `token`.");
  }
  if (typeof objective !== "function") {
    throw new Invalid(`minimize takes the function first, not ${kindOf(objective)}.`);
  }
  requireTree(x0, "The starting point");
  /** @type {object} */
  const x = mapLeaves(copyOf(x0), asFloats);
  /** @type {api.Client} */
  const service = client ?? new Client({ url, token });
  // Made first, so that no evaluation is spent on bad settings or on a start out of bounds.
  const session = await service.create(x, { ...settingsOf(rest), signal });
  try {
    for (let evaluations = 1; ; evaluations++) {
      const found = evaluationOf(await objective(copyOf(x)), session.settings.layout);
      if (evaluations === 1 && !options.optimizer && found.hessian != null) {
        await session.patch({ optimizer: "newton", signal });
      }
      const goesOn = (await onStep?.({ x: copyOf(x), loss: found.loss, evaluations })) !== false;
      const { done, converged, reason } = await report(session, found, evaluations, signal);
      if (done || !goesOn) {
        return {
          x: await session.params({ view: "best", signal }),
          loss: (await session.info({ signal })).status?.best_loss ?? found.loss,
          evaluations,
          converged,
          reason: (done && reason) || "Gave up: onStep returned false.",
        };
      }
    }
  } finally {
    await discard(session);
  }
}

/**
 * @param {api.MinimizeOptions<any>} options
 * @returns {api.CreateOptions}
 */
function settingsOf({ gtol = 1e-5, ftol, maxSteps = 10_000, optimizer, stop, ...settings }) {
  if ("id" in settings || "workers" in settings) {
    throw new Invalid("minimize makes a session of its own. For id or workers, use client.create.");
  }
  return {
    optimizer: optimizer ?? "lbfgs",
    stop: { gtol, ftol, max_steps: maxSteps === Infinity ? null : maxSteps, ...stop },
    ttl_seconds: TTL_SECONDS,
    ...settings,
  };
}

/**
 * Sends an evaluation. If one after the first is refused, the run ends but keeps its best point.
 * @param {api.Session} session
 * @param {Evaluation} found
 * @param {number} evaluations
 * @param {AbortSignal | undefined} signal
 * @returns {Promise<Pick<api.StepReply, "done" | "converged" | "reason">>}
 */
async function report(session, { loss, gradient, hessian }, evaluations, signal) {
  const { optimizer, groups } = session.settings;
  const takesHessian = [optimizer, ...groups].some(({ name }) => name === "newton");
  try {
    return await session.step(gradient, { loss, signal, ...(takesHessian && { hessian }) });
  } catch (error) {
    if (evaluations === 1 || !(error instanceof Invalid)) throw error;
    return { done: true, converged: false, reason: `Gave up: a step failed. ${error.message}` };
  }
}

/**
 * @param {any} result What the function returned.
 * @param {api.PlacedTensor[]} tensors
 * @returns {Evaluation}
 */
function evaluationOf(result, tensors) {
  const { loss, gradient, hessian } = partsOf(result);
  if (typeof loss !== "number" || (gradient == null && Number.isFinite(loss))) {
    throw new Invalid(
      "The function must return { loss, gradient } or [loss, gradient], with any hessian last. " +
        `Its loss is ${kindOf(loss)}, and its gradient is ${kindOf(gradient)}.`,
    );
  }
  if (gradient == null) {
    // A solver backs off from these. Another optimizer refuses them, which ends the run.
    const nans = tensors.map(({ name, shape }) => [name, Array(sizeOf(shape)).fill(NaN)]);
    return { loss, gradient: Object.fromEntries(nans) };
  }
  // A step would skip a missing tensor, and the run would converge without having moved it.
  const given = leavesOf(gradient, tensors[0].name);
  const missing = tensors.find(({ name }) => !given.has(name));
  if (missing) {
    throw new Invalid(
      `The gradient has no "${missing.name}". Give it the form of the starting point.`,
    );
  }
  return { loss, gradient, hessian };
}

/** @param {any} result */
function partsOf(result) {
  if (Array.isArray(result)) return { loss: result[0], gradient: result[1], hessian: result[2] };
  return typeof result === "number" ? { loss: result } : (result ?? {});
}

/**
 * A start in whole numbers, such as an Int32Array, could not move by fractions.
 * @param {any} tensor
 */
function asFloats(tensor) {
  const isWhole = isList(tensor) && /Int\d/i.test(Object.prototype.toString.call(tensor));
  return isWhole ? Float64Array.from(tensor, Number) : tensor;
}
