// minimize, and the solver's loop written by hand.

import { Client, Invalid, minimize } from "gradwire";
import { equal, matches, near, rejects } from "./check.mjs";
import { bowl, rosenbrock } from "./problems.mjs";

/** Runs `minimize`, and checks that it ends on the best point evaluated and leaves no session. */
async function solved(objective, x0, { url, token, onStep, ...options }) {
  const [client, seen] = [new Client({ url, token }), []];
  const note = (progress) => seen.push(progress) && onStep?.(progress);
  const sessions = (await client.list()).length;
  const result = await minimize(objective, x0, { client, onStep: note, ...options });
  const lowest = Math.min(...seen.map(({ loss }) => loss).filter(Number.isFinite));
  const best = seen.findLast(({ loss }) => loss === result.loss);
  near([result.loss], [lowest], 1e-12 * Math.max(Math.abs(lowest), 1));
  equal([result.x, result.evaluations], [best.x, seen.length]);
  equal((await client.list()).length, sessions);
  return { ...result, seen };
}

export async function lbfgsSolvesRosenbrock(access) {
  const x0 = Object.freeze([-1.2, 1]);
  const { x, converged, reason, evaluations } = await solved(rosenbrock, x0, access);
  near(x, [1, 1]);
  matches(reason, /^Converged/);
  equal([converged, evaluations < 80], [true, true]);
}

export async function shardsAreRefusedWithTheCause({ url, token }) {
  const sharded = () => minimize(rosenbrock, [-1.2, 1], { url, token, shards: 2 });
  await rejects(sharded, Invalid, /needs the whole model/);
}

export async function aHessianChoosesNewton(access) {
  const objective = async ({ a, b }) => [
    (a - 1) ** 2 + 1e6 * (a + b) ** 2,
    { b: 2e6 * (a + b), a: 2 * (a - 1) + 2e6 * (a + b) },
    [Float64Array.of(2 + 2e6, 2e6), [2e6, 2e6]],
  ];
  const client = new Client(access);
  let optimizer;
  const onStep = async () => {
    const sessions = await client.list();
    ({ optimizer } = sessions.reduce((a, b) => (a.created_at > b.created_at ? a : b)));
  };
  const { x, converged } = await solved(objective, { a: 2, b: -1 }, { ...access, onStep });
  near([x.a, x.b], [1, -1]);
  equal([converged, optimizer], [true, "newton"]);
}

export async function boundsHoldInEachForm(access) {
  for (const [bounds, lows, highs] of [
    [
      [0, Infinity],
      [0, 0],
      [9, 9],
    ],
    [
      [
        [-1, null],
        [-Infinity, 0.7],
      ],
      [-1, -9],
      [9, 0.7],
    ],
    [
      [null, [0.1, 0.7]],
      [-9, 0.1],
      [9, 0.7],
    ],
    [{ w: [Float64Array.of(0.1, -Infinity), [undefined, 1]] }, [0.1, -9], [9, 1]],
  ]) {
    const { x, seen } = await solved(bowl([-2, 3]), [0.5, 0.5], { ...access, bounds });
    near(x, [Math.max(-2, lows[0]), Math.min(3, highs[1])]);
    const isOutside = ({ x }) => x.some((value, i) => value < lows[i] || value > highs[i]);
    equal(seen.filter(isOutside), []);
  }
}

export async function theResultHasTheFormOfTheStart(access) {
  const memory = Float32Array.of(9, 0, 0, 9);
  const { x } = await solved(bowl([1, 2]), memory.subarray(1, 3), access);
  near(x, [1, 2]);
  equal([x.constructor.name, memory], ["Float32Array", Float32Array.of(9, 0, 0, 9)]);
  near((await solved(bowl([0.5]), Int32Array.of(3), access)).x, [0.5]);

  const nested = (rows) => bowl([1, 2, 3, 4])(rows.flat());
  near((await solved(nested, Array(2).fill([0, 0]), access)).x[1], [3, 4]);
}

export async function aLossThatIsNotFiniteMeansTooFar(access) {
  const barrier = ([x]) => ({ loss: 1e3 * x - Math.log(x), gradient: [1e3 - 1 / x] });
  const bare = ([x]) => (x > 0 ? { ...barrier([x]), hessian: [[x ** -2]] } : Infinity);
  for (const objective of [barrier, bare]) {
    const { x, converged, seen } = await solved(objective, [0.3], access);
    near(x, [1e-3], 1e-7);
    equal([converged, seen.some(({ loss }) => !Number.isFinite(loss))], [true, true]);
  }
}

export async function aRunThatGivesUpSaysWhy(access) {
  const uphill = ([x]) => ({ loss: x * x, gradient: [-2 * x] });
  const sgd = { name: "sgd", lr: 1 };
  for (const [objective, x0, options, pattern] of [
    [rosenbrock, [-1.2, 1], { maxSteps: 5 }, /max_steps=5/],
    [rosenbrock, [-1.2, 1], { onStep: ({ evaluations }) => evaluations < 4 }, /onStep/],
    [rosenbrock, [-1.2, 1], { optimizer: sgd, maxSteps: Infinity }, /a step failed/],
    [uphill, [1], {}, /gradient looks wrong/],
  ]) {
    const { converged, reason } = await solved(objective, x0, { ...access, ...options });
    matches(reason, pattern);
    equal([converged, reason.startsWith("Gave up")], [false, true]);
  }
}

export async function mistakesAreRefusedAndLeaveNoSession(access) {
  const count = async () => (await new Client(access).list()).length;
  const [before, round] = [await count(), bowl([0, 0])];
  for (const [objective, x0, options, pattern] of [
    [[1, 1], round, {}, /takes the function first/],
    [round, [1, -1], { bounds: [0, Infinity] }, /'w'\[1\]/],
    [round, [1, 1], { bounds: [NaN, 2] }, /low side/],
    [round, [1, 1], { bounds: new Map() }, /"bounds" cannot be a Map/],
    [round, { a: 1, b: 1 }, { bounds: [0, 1] }, /give bounds by name/],
    [round, [1, 1], { id: "mine" }, /session of its own/],
    [round, [1, 1], { maxIter: 3 }, /maxIter/],
    [() => 1, [1], {}, /its gradient is undefined/],
    [() => NaN, [1], {}, /Start where both are finite/],
    [() => [1, { a: 0 }], { a: 1, b: 1 }, {}, /gradient has no "b"/],
  ]) {
    await rejects(() => minimize(objective, x0, { ...access, ...options }), Invalid, pattern);
  }
  await rejects(
    () => minimize(() => Promise.reject(new RangeError("mine")), [1], access),
    RangeError,
    /mine/,
  );
  const controller = new AbortController();
  const aborting = { ...access, signal: controller.signal, onStep: () => controller.abort() };
  await rejects(() => minimize(round, [1, 1], aborting), DOMException, /aborted/);
  equal(await count(), before);
}

export async function aLoopOfStepsEndsOnTheBestPoint(access) {
  const [x, seen] = [[-1.2, 1], []];
  const settings = { optimizer: "lbfgs", stop: { max_steps: 2 } };
  const session = await new Client(access).create(x, settings);
  for (let done = false; !done;) {
    const { loss, gradient } = rosenbrock(x);
    seen.push({ loss, x: [...x] });
    ({ done } = await session.step(gradient, { loss }));
  }
  equal([seen.length, x], [2, seen.sort((a, b) => a.loss - b.loss)[0].x]);
  equal((await session.step([1, 1], { loss: 0 })).applied, false);
  equal(await session.params("best"), x);
}
