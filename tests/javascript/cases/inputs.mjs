// Values as people write them: each works, or is refused with its cause.

import { Client, Invalid } from "gradwire";
import { SGD, equal, rejects } from "./check.mjs";

export async function treesAreUpdatedInPlace(access) {
  const row = [1, 2];
  const params = { layers: [{ w: [row, [3, 4]], b: 5 }], scale: Float64Array.of(6), unused: null };
  const session = await new Client(access).create(params, SGD);
  await session.step({ layers: [{ w: [1, 1, 2, 2], b: [3] }], scale: 4 });
  equal(row, [0, 1]);
  equal(params.layers, [{ w: [row, [1, 2]], b: 2 }]);
  equal(params.scale, Float64Array.of(2));
  equal(await session.params(), params);
  equal(
    session.settings.layout.map(({ name, shape }) => `${name} [${shape}]`),
    ["layers.0.w [2,2]", "layers.0.b []", "scale [1]"],
  );
}

export async function viewsTouchOnlyTheirPartOfABuffer(access) {
  const memory = Float32Array.of(9, 1, 2, 9, 3, 9, 10, 20, 30, 9);
  const params = { w: memory.subarray(1, 3), b: memory.subarray(4, 5) };
  const session = await new Client(access).create(params, SGD);
  await session.step({ w: memory.subarray(6, 8), b: new Float32Array(memory.buffer, 32, 1) });
  equal(session.settings.dtype, "float32");
  equal(memory, Float32Array.of(9, -9, -18, 9, -27, 9, 10, 20, 30, 9));
  equal(await session.params(), params);
}

export async function aFlatArrayMayStandForAMatrix(access) {
  const w = new Float64Array(4);
  const session = await new Client(access).create({ w }, { ...SGD, shapes: { w: [2, 2] } });
  await session.step({ w: [Int32Array.of(1, 2), Float32Array.of(3, 4)] });
  equal([w, session.settings.layout[0].shape], [Float64Array.of(-1, -2, -3, -4), [2, 2]]);
}

export async function plainArraysKeepTheBitsOfAFloat32Session(access) {
  const x = [0.1, 0.7];
  const session = await new Client(access).create(x, { dtype: "float32" });
  for (let i = 0; i < 5; i++) await session.step(x);
  equal(x, await session.params());
  equal(x, x.map(Math.fround));
}

export async function aGradientsBufferMayBeReusedAtOnce(access) {
  const [x, gradient] = [[0], Float64Array.of(1)];
  const stepping = (await new Client(access).create(x, SGD)).step(gradient);
  gradient[0] = 100;
  await stepping;
  equal(x, [-1]);
}

export async function tensorsAndRowsMayBeLeftOut(access) {
  const params = {
    table: [
      [1, 1],
      [2, 2],
      [3, 3],
    ],
    b: 1,
  };
  const session = await new Client(access).create(params, SGD);
  await session.step({ table: { indices: Uint8Array.of(2, 0, 2), values: [1, 1, 5, 6, 1, 0] } });
  await session.step({ table: null, b: 3 });
  equal([params.table.flat(), params.b], [[-4, -5, 2, 2, 1, 2], -2]);
  equal(await session.params(), params);
}

export async function anyLossIsSent(access) {
  const session = await new Client(access).create([0], SGD);
  for (const loss of [NaN, Infinity, -Infinity, 1e21]) await session.step([1], { loss });
  equal([session.values, (await session.info()).loss], [[-4], 1e21]);
}

export async function badParametersAreRefused(access) {
  const client = new Client(access);
  const [memory, layer] = [new Float64Array(3), { b: 0 }];
  for (const [params, pattern, options] of [
    [3, /must be an array, or an object of tensors, not a number/],
    [undefined, /not undefined/],
    [{}, /hold no tensor/],
    [new Map([["w", [1]]]), /not a Map/],
    [[[1, 2], [3]], /rows of "w" differ in length/],
    [new Array(2), /holds undefined at index 0/],
    [{ k: ["1"] }, /"k" holds a string/],
    [{ k: [1, NaN] }, /'k'.*NaN/i],
    [{ k: new Int32Array(2) }, /an Int32Array, which cannot hold/],
    [{ k: new Float32Array(2), b: 0 }, /a Float32Array, which cannot hold the session's float64/],
    [Object.freeze({ b: 1 }), /"b" is frozen/],
    [Array(2).fill([0, 0]), /rows of "w" share memory/],
    [Array(2).fill(layer), /"0.b" and "1.b" share memory/],
    [{ a: memory.subarray(0, 2), b: memory.subarray(1) }, /"a" and "b" share memory/],
    [[1], /options must be an object/, "adam"],
    [[1], /"schedule" cannot be a function/, { schedule: (step) => 1 / step }],
    [[1], /lr/, { optimizer: { name: "sgd", lr: NaN } }],
    [[1], /'optimizer'/, { optimiser: "sgd" }],
  ]) {
    await rejects(() => client.create(params, options), Invalid, pattern);
  }
}

export async function badStepsAreRefusedAndChangeNothing(access) {
  const session = await new Client(access).create({ w: [[1, 2, 3]], b: 0 }, SGD);
  for (const [gradient, pattern, options] of [
    [{ w: [[1], [2], [3]] }, /"w" has the shape \[3,1\], and must have \[1,3\]/],
    [{ W: [1, 2, 3] }, /no tensor "W". The session has "w", "b"/],
    [{ w: [1, null, 3] }, /holds null at index 1/],
    [{ w: new BigInt64Array(3) }, /holds a bigint/],
    [{ w: Promise.resolve([1, 2, 3]) }, /not a Promise/],
    [{ w: { indices: [0.5], values: [1, 2, 3] } }, /whole numbers/],
    [[1, 2, 3, 4], /must be an object that names each tensor/],
    [{ b: NaN }, /'b'.*NaN/i],
    [{ b: 1 }, /options must be an object/, 0.5],
    [{ b: 1 }, /loss must be a number, not a string/, { loss: "0.5" }],
    [{ b: 1 }, /no option "los"/, { los: 0.5 }],
  ]) {
    await rejects(() => session.step(gradient, options), Invalid, pattern);
  }
  equal((await session.step({ b: 1 })).step, 1);
  equal(session.values, { w: [[1, 2, 3]], b: -1 });
}

export async function badClientOptionsAreRefused(access) {
  await rejects(() => new Client("ftp://127.0.0.1"), Invalid, /needs http or https/);
  await rejects(() => new Client({ token: "a\nb" }), Invalid, /line break/);
  await rejects(() => new Client({ timeout: 5 }), Invalid, /no option "timeout"/);
  await rejects(() => new Client(access).open(".."), Invalid, /id cannot be "\.\."/);
  equal(new Client(`${access.url}/v1/`).url, access.url);
}
