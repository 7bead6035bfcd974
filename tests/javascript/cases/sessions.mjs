// The calls of a client and of a session.

import {
  Client,
  Conflict,
  Invalid,
  NotFound,
  StepConflict,
  Unauthorized,
  minimize,
} from "gradwire";
import { SGD, equal, matches, rejects } from "./check.mjs";

export async function aSessionWithoutWeightsGivesDeltas(access) {
  const session = await new Client(access).create(null, { ...SGD, shapes: { w: 2, b: [] } });
  const { deltas, lr, grad_norm } = await session.step({ w: [3, 0], b: 4 }, { lr: 0.5 });
  equal([deltas, lr, grad_norm], [{ w: Float64Array.of(-1.5, 0), b: -2 }, 0.5, 5]);
  equal([session.joined, (await session.info()).has_params], [false, false]);
}

export async function shardsChangeNoBit(access) {
  const client = new Client(access);
  async function ending(first, second) {
    const x = { a: Float64Array.from({ length: 900 }, (_, i) => Math.sin(i)), b: [1, 2] };
    const session = await client.create(x, { clip: { norm: 1 }, shards: first });
    await session.step(x);
    await session.step({ b: x.b });
    const copy = await client.restore(await session.checkpoint(), { shards: second });
    await copy.step(copy.values);
    equal([session.settings.shards, copy.settings.shards], [first, second]);
    return [x, copy.values, await copy.params()];
  }
  equal(await ending(3, 2), await ending(1, 1));
}

export async function aSecondCallerJoinsOrOpens(access) {
  const client = new Client(access);
  const first = await client.create({ k: [1, 2] }, SGD);
  await first.step({ k: [1, 1] });
  const second = await client.create({ k: [7, 7] }, { ...SGD, id: first.id });
  equal([first.joined, second.joined, second.values], [false, true, { k: [0, 1] }]);
  equal((await client.open(first.id)).values, { k: Float64Array.of(0, 1) });

  await first.step({ k: [1, 1] });
  await rejects(() => second.step({ k: [5, 5] }), StepConflict, /step/);
  equal(await second.load(), { k: [-1, 0] });
}

export async function replacedParametersReachTheOtherCaller(access) {
  const client = new Client(access);
  const session = await client.create([1], SGD);
  await (await client.open(session.id)).setParams([5]);
  const { applied, replaced } = await session.step([1]);
  equal([applied, replaced, session.values], [false, true, [5]]);
}

export async function forksAndCheckpointsGoOnWithTheSameBits(access) {
  const client = new Client(access);
  const session = await client.create({ x: [1, 2] }, { optimizer: "adam" });
  const twoSteps = async (each) => {
    for (let i = 0; i < 2; i++) await each.step(each.values);
    return Array.from(each.values.x);
  };
  await twoSteps(session);
  const [fork, checkpoint] = [await session.fork(), await session.checkpoint()];
  const wanted = await twoSteps(session);
  await session.restore(checkpoint);
  for (const each of [fork, session, await client.restore(checkpoint.buffer)]) {
    equal(await twoSteps(each), wanted);
  }
}

export async function settingsMetricsAndHistory(access) {
  const client = new Client(access);
  const session = await client.create([0], { ...SGD, ema: 0.5 });
  equal((await session.patch({ optimizer: { lr: 2 } })).lr, 2);
  await session.step([1], { loss: 3 });
  await session.step([1], { optimizer: { maximize: true } });
  equal(await session.metric(0.25), { step: 2, lr: 2 });
  equal([session.values, await session.params("eval")], [[0], [-0.5]]);
  const points = await session.history();
  equal([points[0].loss, points.at(-1).metric], [3, 0.25]);
  equal((await client.optimizers()).adam.options.lr.default, 0.001);
  equal("cosine" in (await client.schedules()), true);

  const isListed = async () => (await client.list()).some(({ id }) => id === session.id);
  equal(await isListed(), true);
  await session.delete();
  await session.delete();
  equal(await isListed(), false);
  await rejects(() => session.step([1]), NotFound, /session/);
}

export async function aLaterSessionIsDeletedOnlyByAHandleThatHasGoneOverToIt(access) {
  const client = new Client(access);
  const first = await client.create([0], SGD);
  await (await client.open(first.id)).delete();
  const later = await client.create([5], { ...SGD, id: first.id });
  await first.delete();
  await first.info(); // To look at the later one is not to go over to it.
  await first.delete();
  equal((await later.info()).step, 0);
  await first.load();
  await first.delete();
  await rejects(() => later.info(), NotFound, /session/);
}

export async function aChangeReachesALaterSessionWhileItsCallerWaits(access) {
  const client = new Client(access);
  const first = await client.create([1], SGD);
  const [file, id] = [await first.checkpoint(), first.id];
  const changes = [
    [() => first.setParams([2]), [2]],
    [() => first.patch({ ema: 0.5 }), [5]],
    [() => first.restore(file), [1]],
    [() => client.restore(file, { id, replace: true }), [1]],
  ];
  for (const [change, params] of changes) {
    await (await client.open(id)).delete();
    const later = await client.create([5], { ...SGD, id });
    await change();
    equal(await later.params(), params);
  }
  await (await client.open(id)).delete();
  await first.restore(file);
  await first.delete();
}

export async function aLateMetricLeaveOrJoinSparesALaterSession(access) {
  const kept = [];
  const keep = (url, init) => (init.method === "GET" || kept.push([url, init]), fetch(url, init));
  const client = new Client({ ...access, fetch: keep });
  const settings = { ...SGD, workers: { mode: "sync", count: 2 } };
  const first = await client.create([0], settings);
  await first.metric(1);
  await first.leave(0);
  await client.open(first.id, { worker: 0 });
  const late = kept.slice(-3);
  await first.delete();
  await client.create([5], { ...settings, id: first.id });
  for (const [url, init] of late) equal((await fetch(url, { ...init, signal: null })).status, 404);
}

export async function namedMetricsRangesAndTags(access) {
  const client = new Client(access);
  const word = `${Math.random()}&é+`;
  const session = await client.create([0], { ...SGD, tags: { word } });
  for (const loss of [NaN, undefined, -Infinity, 2]) await session.step([1], { loss });
  await session.metric(Infinity, { name: "gain", report: 0 });
  await session.metric(1, { name: "gain", report: 0 });
  const [nan, unsent, low, last] = await session.history();
  equal([nan.not_finite, low.not_finite], [{ loss: "NaN" }, { loss: "-Infinity" }]);
  equal([unsent.loss, unsent.not_finite], [null, undefined]);
  equal([last.metrics, Number(last.not_finite["metrics.gain"])], [{ gain: null }, Infinity]);
  equal(await session.history({ first: 2, last: 3 }), [unsent, low]);
  equal((await session.history({ points: 2 }))[0].stretch.count, 3);
  await rejects(() => session.history({ from: 2 }), Invalid, /first, last, points/);

  const copy = await session.fork({ tags: { seed: 2 } });
  const found = await client.list({ search: `seed=2 ${word}` });
  equal([found.length, found[0].id, found[0].tags.word], [1, copy.id, word]);
}

export async function aSessionWithAWireGetsPlainValues(access) {
  const session = await new Client(access).create(new Float32Array(3), { ...SGD, wire: "int8" });
  await session.step([0.3, 1, 2]);
  equal(session.values, await session.params());
  equal(session.values[2], -2);
}

export async function aStepThatWasNotAwaitedIsNoticed(access) {
  const session = await new Client(access).create([0], SGD);
  const first = session.step([1]);
  await rejects(() => session.step([2]), Conflict, /Await that first/);
  await first;
  equal(session.values, [-1]);
}

export async function errorsHaveTheirKindAndCode({ url }) {
  const client = new Client(url, { token: "wrong" });
  const error = await rejects(() => client.list(), Unauthorized, /token is not known/);
  equal([error.status, error.code], [401, "unauthorized"]);
  matches(`${error}`, /^Unauthorized: /);
}

export async function noMisplacedArgumentIsIgnored(access) {
  const client = new Client(access);
  const workers = { mode: "sync", count: 2 };
  const session = await client.create([1], { ...SGD, workers, worker: 0 });
  const slope = ([x]) => [x * x, [2 * x]];
  const mistakes = [
    [() => session.createToken("worker", 3600), /ttl_seconds.*not a number/],
    [() => session.createToken("viewer", { role: "worker" }), /no option "role"/],
    [() => session.createToken("worker", { worker: NaN }), /not NaN/],
    [() => session.revokeToken({ id: "0" }), /not an Object/],
    [() => session.leave({ worker: 1 }), /string or a number/],
    [() => session.load({ w: [0] }), /no option "w"/],
    [() => session.delete(AbortSignal.abort()), /not an AbortSignal/],
    [() => session.metric(0.5, 3), /not a number/],
    [() => session.history(10), /not a number/],
    [() => session.patch(0.1), /not a number/],
    [() => session.fork(2), /not a number/],
    [() => client.open(session.id, 1), /not a number/],
    [() => client.open(session.id, { worker: { id: 1 } }), /string or a number/],
    [() => minimize(slope, [1], () => {}), /not a function/],
    [() => minimize(slope, [1], { client, token: "another" }), /either `client`/],
    [() => new Client(access.url, access.token), /{ token }, not a string/],
    [() => new Client({ token: { token: "a" } }), /must be a string/],
    [() => new Client("a:1,b:1/owners/js"), /the same \/owners/],
    [() => new Client(8000), /not a number/],
  ];
  for (const [mistake, cause] of mistakes) await rejects(mistake, Invalid, cause);
  equal([await session.tokens(), (await session.info()).roster.members], [[], []]);
}
