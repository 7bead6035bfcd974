// The service's routes. Addresses are relative, so the page also works under a proxy's prefix.

import { saveFile } from "./dom.js";
import { failureOf, noAnswer, noSession } from "./problems.js";

const TOKEN_KEY = "gradwire.token";
const READ_TIMEOUT_MS = 30_000;
const PAGE_SIZE = 500;
const VALID_ID = /^[A-Za-z0-9][\w.-]{0,127}$/;
const SESSION_TOKEN = /^gw~[\w.-]*~([\w.-]+)~[0-9a-f]{16}~[0-9a-f]{48}$/;

/** Kept for this tab alone, and sent only in a header. */
export const token = {
  get: () => sessionStorage.getItem(TOKEN_KEY),
  set: (secret) => sessionStorage.setItem(TOKEN_KEY, secret),
  clear: () => sessionStorage.removeItem(TOKEN_KEY),
};

/** The one session that a viewer's token opens. Any other token, or none, gives null. */
export const onlySession = (secret = token.get()) => SESSION_TOKEN.exec(secret)?.[1] ?? null;

let clockSkew = 0;

/** Unix seconds on the service's clock, which a laptop's may be far from. */
export const now = () => Date.now() / 1000 + clockSkew;

function noteClock(response) {
  const skew = (Date.parse(response.headers.get("Date")) - Date.now()) / 1000;
  clockSkew = Math.abs(skew) > 2 ? skew : 0; // The header is only good to a second or two.
}

/** Resolves to the reply's body, read by the `Response` method that `as` names. */
async function request(method, path, options = {}) {
  const { body, signal, key, accept, as = "json", secret = token.get() } = options;
  const headers = {};
  if (secret) headers.Authorization = `Bearer ${secret}`;
  if (body) headers["Content-Type"] = "application/json";
  if (key) headers["Idempotency-Key"] = key;
  if (accept) headers.Accept = accept;
  const sent = { method, headers, signal, body: JSON.stringify(body), cache: "no-store" };
  const unanswered = () => Promise.reject(noAnswer());
  const response = await fetch(`v1/${path}`, sent).catch(unanswered);
  noteClock(response);
  if (!response.ok) throw await failureOf(response);
  return response[as]().catch(unanswered);
}

/** Whether a read failed because no session has, or could have, the id. A proxy's 404 may pass. */
export const isMissing = ({ kind }) => ["not-found", "invalid"].includes(kind);

const nullIfMissing = (error) => (isMissing(error) ? null : Promise.reject(error));
const withTimeout = (signal) =>
  AbortSignal.any([signal, AbortSignal.timeout(READ_TIMEOUT_MS)].filter(Boolean));

export const read = (path, signal) => request("GET", path, { signal: withTimeout(signal) });
export const pathOf = (id) => `sessions/${encodeURIComponent(id)}`;

export const isValidId = (id) => VALID_ID.test(id);

/** Reads sessions with their tags' numbers as text, since a 64-bit seed does not fit a number. */
async function readTagged(path, signal) {
  const text = await request("GET", path, { as: "text", signal: withTimeout(signal) });
  const reply = JSON.parse(text);
  const spelled = JSON.parse(text, (_, value, context) =>
    typeof value === "number" ? (context?.source ?? value) : value,
  );
  const [sessions, twins] = [reply, spelled].map((each) => each.sessions ?? [each]);
  sessions.forEach((session, i) => (session.tags = twins[i].tags));
  return reply;
}

/** An id such as "a/history" would name another route. */
export const readSession = (id, signal) =>
  isValidId(id) ? readTagged(pathOf(id), signal) : Promise.reject(noSession());

export const findSession = (id, signal) => readSession(id, signal).catch(nullIfMissing);

/** Reads what the page would begin with. A worker's token is refused the history. */
export function checkToken(secret) {
  const id = onlySession(secret);
  const path = id ? `${pathOf(id)}/history?last=0` : "sessions?limit=1";
  return request("GET", path, { secret, signal: withTimeout() });
}

/** The first `pages` pages of the sessions that match `search`, and whether there are more. */
export async function listSessions(search, pages, signal) {
  const query = new URLSearchParams({ limit: PAGE_SIZE, ...(search && { search }) });
  const sessions = [];
  for (let count = 0; count < pages; count++) {
    const page = await readTagged(`sessions?${query}`, signal);
    sessions.push(...page.sessions);
    if (!page.next) return { sessions, hasMore: false };
    query.set("after", page.next);
  }
  return { sessions, hasMore: true };
}

/** The session as these changes would leave it. Nothing is changed. */
export const previewChange = (id, body, signal) =>
  request("PATCH", `${pathOf(id)}?dry_run=true`, { body, signal: withTimeout(signal) });

export const changeSession = (id, body, key) => request("PATCH", pathOf(id), { body, key });
export const forkSession = (id, body, key) => request("POST", `${pathOf(id)}/fork`, { body, key });

/** A deletion takes no key: its resend finds the session gone, and spares a later one of that id. */
export const deleteSession = ({ id, created_at }) =>
  request("DELETE", `${pathOf(id)}?created_at=${created_at}`, { as: "text" }).catch((error) =>
    error.kind === "not-found" ? null : Promise.reject(error),
  );

/** Fetched, where a link would be simpler, because a link cannot carry the token. */
async function download(path, name, accept) {
  saveFile(await request("GET", path, { accept, as: "blob" }), name);
  return name;
}

/** These save a file, and resolve to its name. */
export const downloadCheckpoint = (id) => download(`${pathOf(id)}/checkpoint`, `${id}.safetensors`);
export const downloadHistory = (id) =>
  download(`${pathOf(id)}/history?points=1000000`, `${id}.csv`, "text/csv");
