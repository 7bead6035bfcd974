// A user's program. It must compile, with an error on each marked line, and then run.

import { Client, GradwireError, minimize, type Evaluation, type Session } from "gradwire";

interface Model {
  k: Float64Array;
  layers: { w: number[][]; b: number }[];
}

const model: Model = { k: new Float64Array(2), layers: [{ w: [[1, 2]], b: 0 }] };
const client = new Client();
const session: Session<Model> = await client.create(model, {
  optimizer: { name: "adam", lr: 0.1 },
  groups: [{ match: "*.b", lr: 0.2 }],
  bounds: { k: [new Float64Array(2), Infinity], "*.w": [null, 5] },
});
await session.step({ k: [1, 2], layers: [{ w: { indices: [0], values: [[1, 1]] } }] }, { loss: 1 });
const copy: Model = await session.params();

const blind = await client.create(null, { shapes: { w: [2, 2] } });
const { deltas, step } = await blind.step(new Float32Array(4));
const opened = await client.open(session.id, { values: copy });
opened.values.layers[0].b satisfies number;

const { token, worker } = await session.createToken("viewer", { ttl_seconds: 60 });
const watched = await new Client({ token }).open(session.id, { worker });
watched.settings.privacy_spent?.delta satisfies number | undefined;

await session.patch({ tags: { seed: 1 } });
await session.metric(0.5, { name: "accuracy" });
const [point] = await session.history({ first: 0, points: 10 });
point.stretch?.values.loss.max satisfies number | null | undefined;
(await client.list({ search: "seed=1" }))[0].last_loss?.step satisfies number | undefined;

const bowl = ({ p }: { p: number }): Evaluation<{ p: number }> => [p * p, { p: 2 * p }];
const { x, converged } = await minimize(bowl, { p: 1 }, { bounds: { p: [0.5, Infinity] } });
const square = async ([a]: number[]) => ({ loss: a * a, gradient: [2 * a], hessian: [[2]] });
(await minimize(square, [1], { bounds: [[-1, null]] })).x satisfies number[];

await session.delete();
const code = await session.info().catch((error) => error instanceof GradwireError && error.code);
console.log(converged, x.p, deltas && step, code);

export function mistakes() {
  // @ts-expect-error: there is no such tensor.
  session.step({ kk: [1, 2] });
  // @ts-expect-error: the loss is an option.
  session.step({ k: [1, 2] }, 0.5);
  // @ts-expect-error: without parameters, it needs shapes.
  client.create(null, {});
  // @ts-expect-error: there is no such mode.
  client.create([0], { workers: { mode: "lockstep" } });
  // @ts-expect-error: there is no such view.
  session.params("worst");
  // @ts-expect-error: the gradient is not in the form of the start.
  minimize(({ p }) => ({ loss: p, gradient: { q: 1 } }), { p: 1 });
  // @ts-expect-error: the result is in the form of the start.
  x.q;
}
