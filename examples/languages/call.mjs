// A request to Gradwire that is sent again until it is answered or refused.

const url = `${process.env.GRADWIRE_URL ?? "http://127.0.0.1:8000"}/v1`;
const token = process.env.GRADWIRE_TOKEN;

/** `body` is an object, sent as JSON, or a typed array, sent as its bytes. */
export async function call(method, path, body) {
  const isRaw = ArrayBuffer.isView(body);
  const request = {
    method,
    redirect: "manual", // Following a 301 would turn a POST into a GET.
    body: isRaw ? body : JSON.stringify(body),
    headers: {
      "Content-Type": isRaw ? "application/octet-stream" : "application/json",
      ...(token && { Authorization: `Bearer ${token}` }),
    },
  };
  for (let pause = 0.05; ; pause *= 2) {
    const { status, headers, bytes, error } = await attempt(path, request);
    const text = () => new TextDecoder().decode(bytes);
    // A DELETE that was resent finds the session gone.
    if (status < 300 || (method === "DELETE" && status === 404)) {
      return { headers, bytes, json: () => JSON.parse(text()) };
    }
    const mayPass = error || status === 408 || status === 429 || status >= 500;
    if (!mayPass || pause > 60) throw error ?? new Error(`${status} ${text()}`);
    const seconds = Number(headers?.get("Retry-After")) || pause;
    await new Promise((resolve) => setTimeout(resolve, 1000 * seconds));
  }
}

async function attempt(path, request) {
  try {
    const reply = await fetch(url + path, { ...request, signal: AbortSignal.timeout(120_000) });
    // The body is read here, since a reply can be lost halfway through it too.
    return { status: reply.status, headers: reply.headers, bytes: await reply.arrayBuffer() };
  } catch (error) {
    return { error };
  }
}
