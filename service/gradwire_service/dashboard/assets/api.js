// The service's routes. Addresses are relative, so the page also works under a proxy's prefix.

import { saveFile } from "./dom.js";

const TOKEN_KEY = "gradwire.token";
const READ_TIMEOUT_MS = 30_000;

/** Kept for this tab alone, and sent only in a header. */
export const token = {
  get: () => sessionStorage.getItem(TOKEN_KEY),
  set: (secret) => sessionStorage.setItem(TOKEN_KEY, secret),
  clear: () => sessionStorage.removeItem(TOKEN_KEY),
};

let clockSkew = 0;

/** Unix seconds on the service's clock, which a laptop's may be far from. */
export const now = () => Date.now() / 1000 + clockSkew;

function noteClock(response) {
  const skew = (Date.parse(response.headers.get("Date")) - Date.now()) / 1000;
  clockSkew = Math.abs(skew) > 5 ? skew : 0; // The header is only good to a second or two.
}

async function request(method, path, { body, signal, headers = {}, secret = token.get() } = {}) {
  if (secret) headers.Authorization = `Bearer ${secret}`;
  if (body) headers["Content-Type"] = "application/json";
  const options = { method, headers, signal, body: JSON.stringify(body), cache: "no-store" };
  const response = await fetch(`v1/${path}`, options).catch(() => {
    throw new Error("The service is not answering.");
  });
  noteClock(response);
  if (response.ok) return response;
  const problem = await response.json().catch(() => null);
  const error = new Error(problem?.detail ?? `The service answered ${response.status}.`);
  throw Object.assign(error, { status: response.status, type: problem?.type });
}

/** Whether a read failed because no session has, or could have, the id. A proxy's 404 may pass. */
export const isMissing = ({ type }) =>
  ["urn:gradwire:not-found", "urn:gradwire:invalid"].includes(type);

export async function read(path, signal) {
  const patience = AbortSignal.any([signal, AbortSignal.timeout(READ_TIMEOUT_MS)]);
  return (await request("GET", path, { signal: patience })).json();
}

export const pathOf = (id) => `sessions/${encodeURIComponent(id)}`;

export const checkToken = (secret) => request("GET", "sessions?limit=1", { secret });

/** The first `pages` pages of sessions, and whether there are more. */
export async function listSessions(pages, signal) {
  let { sessions, next } = await read("sessions", signal);
  for (let count = 1; next && count < pages; count++) {
    const page = await read(`sessions?after=${encodeURIComponent(next)}`, signal);
    [sessions, next] = [sessions.concat(page.sessions), page.next];
  }
  return { sessions, hasMore: Boolean(next) };
}

export const changeSession = (id, body) => request("PATCH", pathOf(id), { body });
export const deleteSession = (id) => request("DELETE", pathOf(id));

export async function forkSession(id, body) {
  return (await request("POST", `${pathOf(id)}/fork`, { body })).json();
}

/** Fetched, where a link would be simpler, because a link cannot carry the token. */
async function download(path, name, headers) {
  saveFile(await (await request("GET", path, { headers })).blob(), name);
  return name;
}

/** These save a file, and resolve to its name. */
export const downloadCheckpoint = (id) => download(`${pathOf(id)}/checkpoint`, `${id}.safetensors`);
export const downloadHistory = (id) =>
  download(`${pathOf(id)}/history?points=1000000`, `${id}.csv`, { Accept: "text/csv" });
