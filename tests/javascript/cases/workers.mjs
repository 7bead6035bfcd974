// Several workers on one session.

import { Client, Forbidden, Unauthorized, WorkersMissing } from "gradwire";
import { SGD, equal, rejects } from "./check.mjs";

/** Workers 0, 1, ... start together, each offering its own parameters. */
function team(access, size, workers, start = (worker) => [worker]) {
  const settings = { ...SGD, id: crypto.randomUUID(), workers };
  const join = (_, worker) => new Client(access).create(start(worker), { ...settings, worker });
  return Promise.all(Array.from({ length: size }, join));
}

async function untilState(session, worker, wanted) {
  const isThere = ({ name, state }) => name === `${worker}` && state === wanted;
  while (!(await session.info()).roster.members.some(isThere));
}

export async function syncWorkersShareAStartAndEachRound(access) {
  const all = await team(access, 3, { mode: "sync", count: 3 });
  const [start] = all[0].values;
  equal(all.filter(({ joined }) => !joined).length, 1);
  for (let round = 0; round < 2; round++) {
    await Promise.all(all.map((each, i) => each.step([4 * i], { weight: i === 2 ? 2 : 1 })));
  }
  for (const { values } of all) equal(values, [start - 10]);
}

export async function aSyncWorkerGetsTheDeltasOfTensorsThatItLeftOut(access) {
  const start = () => ({ a: 0, b: 0, c: 7 });
  const [first, second] = await team(access, 2, { mode: "sync", count: 2 }, start);
  await Promise.all([first.step({ a: 2 }), second.step({ b: 4 })]);
  for (const { values } of [first, second]) equal(values, { a: -1, b: -2, c: 7 });
}

export async function aWorkerWithoutDataKeepsUp(access) {
  const start = () => ({ a: 7, table: [[0], [0]], c: 0 });
  const [busy, idle] = await team(access, 2, { mode: "sync", count: 2 }, start);
  for (const gradient of [{ c: 1 }, { table: { indices: [1], values: [2] } }]) {
    await Promise.all([busy.step(gradient), idle.step(start(), { weight: 0 })]);
  }
  for (const { values } of [busy, idle]) equal(values, { a: 7, table: [[0], [-2]], c: -1 });
}

export async function aRestartedWorkerGetsTheRoundOfItsFirstGradient(access) {
  const start = () => ({ a: 7, b: 7, c: 0, d: 7 });
  const [old, other] = await team(access, 2, { mode: "sync", count: 2 }, start);
  const waiting = old.step({ c: 2 });
  await untilState(other, 0, "waiting");
  const restarted = await new Client(access).open(old.id, { worker: 0, values: start() });
  await Promise.all([waiting, other.step({ c: 4 })]);
  // Its request has every tensor, and the reply only one.
  equal((await restarted.step(start())).applied, false);
  equal(restarted.values, { a: 7, b: 7, c: -3, d: 7 });
}

export async function aWorkerLeavesAndAnotherTakesItsPlace(access) {
  const [stays, leaves] = await team(access, 2, { mode: "sync", count: 2 }, () => [0]);
  const waiting = stays.step([1]);
  await untilState(leaves, 0, "waiting");
  await leaves.leave();
  await waiting;
  const newcomer = await new Client(access).open(stays.id, { worker: "new one", values: [9] });
  equal(newcomer.values, [-1]);
  await Promise.all([stays.step([1]), newcomer.step([3])]);
  equal([stays.values, newcomer.values], [[-3], [-3]]);
}

export async function aRoundThatTimesOutKeepsItsGradient(access) {
  const workers = { mode: "sync", count: 2, timeout_seconds: 0.05 };
  const [early, late] = await team({ ...access, patienceSeconds: 0 }, 2, workers, () => [0]);
  await rejects(() => early.step([2]), WorkersMissing, /worker/);
  await late.step([4]);
  equal([early.isSettled, early.values], [false, [0]]);
  await early.settle();
  equal([early.values, late.values], [[-3], [-3]]);
}

export async function asyncWorkersGetParametersAndStaleness(access) {
  const workers = { mode: "async", staleness_scaling: "inverse" };
  const [fast, slow] = await team(access, 2, workers, () => [0]);
  await fast.step([1]);
  const { staleness, replaced } = await slow.step([1]);
  equal([staleness, replaced, slow.values], [1, true, [-1.5]]);
}

export async function anSspWorkerWaitsForTheSlowest(access) {
  const [fast, slow] = await team(access, 2, { mode: "ssp", count: 2, max_lead: 1 }, () => [0]);
  await fast.step([1]);
  const ahead = fast.step([2]);
  await untilState(slow, 0, "ahead");
  equal(await slow.params(), [-1]);
  await slow.step([4]);
  await ahead;
  equal(fast.values, [-7]);
}

export async function workersTrainOnTokensOfTheirOwn(access) {
  const settings = { ...SGD, id: crypto.randomUUID(), workers: { mode: "sync", count: 2 } };
  const owner = await new Client(access).create([5], settings);
  const made = [];
  for (const worker of [0, 1]) made.push(await owner.createToken("worker", { worker }));
  const [first, second] = made.map(({ token }) => new Client({ ...access, token }));
  const all = [
    await first.create([0], { ...settings, worker: 0 }),
    await second.open(settings.id, { worker: 1, values: [0] }),
  ];
  await Promise.all(all.map((each, i) => each.step([4 * i])));
  for (const { values } of all) equal(values, [3]);
  await rejects(() => all[0].step([1], { lr: 1e6 }), Forbidden, /cannot send lr/);
  await all[1].leave();
  await owner.revokeToken(made[0].id);
  await rejects(() => all[0].info(), Unauthorized, /revoked/);
  const left = (await owner.tokens()).map(({ worker }) => worker);
  equal(left, ["1"]);
}
