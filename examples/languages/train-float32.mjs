// Fits y = w x + b with fetch and Float32Array, whose bytes are the protocol's raw encoding.

import { call } from "./call.mjs";

const points = [[-2, -8.2], [-1, -4.9], [0, -2.1], [1, 1.3], [2, 3.9]];

function evaluate([w, b]) {
  const mean = (term) =>
    points.reduce((sum, [x, y]) => sum + term(w * x + b - y, x), 0) / points.length;
  return {
    loss: mean((error) => error * error),
    grads: Float32Array.of(mean((error, x) => 2 * error * x), mean((error) => 2 * error)),
  };
}

// With an id of our own, a creation that is sent twice makes one session.
const id = crypto.randomUUID();
const params = new Float32Array(2);
const created = await call("POST", "/sessions", {
  id,
  dtype: "float32",
  // As a list, the shapes fix the order of the values in a raw body.
  shapes: [{ name: "w", shape: [] }, { name: "b", shape: [] }],
  params: { w: params[0], b: params[1] },
  optimizer: { name: "momentum", lr: 0.2, momentum: 0.3 },
  ttl_seconds: 3600,
});

let { step, stamp } = created.json();
for (;;) {
  const { loss, grads } = evaluate(params);
  // Test before stepping: a reply's norm is that of the point which the step has left.
  if (Math.hypot(...grads) < 1e-4) break;
  if (step >= 100) throw new Error("Not converged after 100 steps.");
  const query = new URLSearchParams({ step, stamp, loss });
  const { headers, bytes } = await call("POST", `/sessions/${id}/step?${query}`, grads);
  const values = new Float32Array(bytes);
  if (headers.get("Gradwire-Body") === "params") params.set(values);
  else values.forEach((delta, index) => (params[index] += delta));
  step = Number(headers.get("Gradwire-Step"));
  stamp = headers.get("Gradwire-Stamp");
}

await call("DELETE", `/sessions/${id}`);
console.log(JSON.stringify({ w: params[0], b: params[1], step }));
