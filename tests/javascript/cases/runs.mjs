// Runs that the tests disturb or watch from outside. Each returns what it ended with.

import { Client, Conflict, Unavailable, minimize } from "gradwire";
import { SGD, equal, rejects } from "./check.mjs";
import { rosenbrock } from "./problems.mjs";

/** Adam on half the squared norm, whose gradient is the point itself. */
export async function train({ start, steps, dtype, ...access }) {
  const x = (dtype === "float32" ? Float32Array : Float64Array).from(start);
  const session = await new Client(access).create(x, { optimizer: { name: "adam", lr: 0.1 } });
  for (let step = 0; step < steps; step++) await session.step(x, { loss: step });
  equal([x, (await session.info()).updates], [await session.params(), steps]);
  await session.delete();
  return Array.from(x);
}

export async function stepOnce({ gradient, ...access }) {
  const session = await new Client(access).create({ a: 0, b: 0 }, SGD);
  await session.step(gradient);
  return session.values;
}

export async function solve(access) {
  return minimize(rosenbrock, [-1.2, 0.5], { ...access, bounds: [-2, 0.8] });
}

/** The first step fails for good, and then the caller sends `next`. */
export async function stepAfterFailure({ next, ...access }) {
  const session = await new Client({ ...access, patienceSeconds: 0 }).create([0], SGD);
  await rejects(() => session.step([1]), Unavailable, /No reply/);
  equal([session.isSettled, session.values], [false, [0]]);
  const { applied, step } = await session.step([next]);
  return { applied, step, x: session.values, held: await session.params() };
}

/** Aborts a step once the service has applied it, as a second client sees. */
export async function abortThenSettle({ direct, ...access }) {
  const session = await new Client(access).create([0], SGD);
  const watcher = await new Client({ ...access, url: direct }).open(session.id);
  const controller = new AbortController();
  const stepping = session.step([1], { signal: controller.signal });
  while ((await watcher.info()).step === 0);
  controller.abort(new RangeError("enough"));
  await rejects(() => stepping, RangeError, /enough/);
  const before = [...session.values];
  await session.settle();
  return [before, session.values, await session.settle()];
}

export async function stepAfterFailedUpload({ id, ...access }) {
  const session = await new Client({ ...access, patienceSeconds: 0 }).open(id);
  await rejects(() => session.setParams([5]), Unavailable, /No reply/);
  await rejects(() => session.step([1]), Conflict, /call load\(\)/);
  await session.load();
  await session.step([1]);
  return Array.from(session.values);
}

export async function failure(access) {
  const error = await rejects(() => new Client(access).list(), Error, /./);
  return `${error}`;
}
