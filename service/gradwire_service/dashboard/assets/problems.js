// A failed request, in the page's words. The service's own `detail` is advice for programs.

const TYPE_PREFIX = "urn:gradwire:";

const WORDS = {
  unauthorized: "The service does not know this token.",
  forbidden: "The service does not accept requests from this address.",
  "not-found": "The session no longer exists.",
  invalid: "The service does not accept this.",
  conflict: "This does not fit the session as it is now.",
  "lost-data": "The service's store has lost some of this session.",
  "too-large": "This would pass one of the service's limits.",
  "plugin-failed": "A plug-in failed on the service.",
  overloaded: "The service is too busy.",
  "store-full": "The service's store is full.",
  unavailable: "The service cannot answer just now.",
};
const LIMIT_WORDS = { max_sessions: "The service holds as many sessions as it may." };
const QUOTA_WORDS = {
  max_sessions: "Your name has as many sessions as its quota allows.",
  max_stored_bytes: "Your name's quota of stored bytes has no room for this.",
  max_in_flight_bytes: "Your name's quota of memory has no room for this.",
};

export const noAnswer = () =>
  Object.assign(new Error("The service is not answering."), { isRefusal: false });
export const noSession = () => Object.assign(new Error(WORDS["not-found"]), { kind: "not-found" });

/** `isRefusal` says that the request changed nothing. After any other failure, it may have. */
export async function failureOf(response) {
  const { status } = response;
  const problem = await response.json().catch(() => null);
  const type = String(problem?.type);
  const kind = type.startsWith(TYPE_PREFIX) ? type.slice(TYPE_PREFIX.length) : null;
  const limitWords = problem?.quota == null ? LIMIT_WORDS : QUOTA_WORDS;
  const message = limitWords[problem?.limit] ?? WORDS[kind] ?? `The service answered ${status}.`;
  const isRefusal = (status < 500 && ![408, 429].includes(status)) || kind === "plugin-failed";
  return Object.assign(new Error(message), { status, kind, isRefusal });
}

/** For a promise's `catch`: gives failures of one kind a message that fits the place. */
export const reword = (kind, message) => (error) => {
  throw error.kind === kind ? Object.assign(error, { message }) : error;
};
