// Fits y = w x + b with fetch and JSON.

import { call } from "./call.mjs";

const points = [[-2, -8.2], [-1, -4.9], [0, -2.1], [1, 1.3], [2, 3.9]];

function evaluate({ w, b }) {
  const mean = (term) =>
    points.reduce((sum, [x, y]) => sum + term(w * x + b - y, x), 0) / points.length;
  return {
    loss: mean((error) => error * error),
    grads: { w: mean((error, x) => 2 * error * x), b: mean((error) => 2 * error) },
  };
}

// With an id of our own, a creation that is sent twice makes one session.
const id = crypto.randomUUID();
let params = { w: 0, b: 0 };
const optimizer = { name: "momentum", lr: 0.2, momentum: 0.3 };
let reply = (await call("POST", "/sessions", { id, params, optimizer, ttl_seconds: 3600 })).json();

for (;;) {
  const { step, stamp } = reply;
  const { loss, grads } = evaluate(params);
  // Test before stepping: a reply's grad_norm is that of the point which the step has left.
  if (Math.hypot(grads.w, grads.b) < 1e-4) break;
  if (step >= 100) throw new Error("Not converged after 100 steps.");
  reply = (await call("POST", `/sessions/${id}/step`, { step, stamp, loss, grads })).json();
  params = reply.params ?? { w: params.w + reply.deltas.w, b: params.b + reply.deltas.b };
}

await call("DELETE", `/sessions/${id}`);
console.log(JSON.stringify({ ...params, step: reply.step }));
