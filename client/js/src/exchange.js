// One attempt at a request: `fetch`, the whole reply, and a limit on silence.

/** @import { Reply } from "./replies.js" */

const LONGEST_TIMER_MS = 2 ** 31 - 1; // A longer one would fire at once.

/**
 * Rejects with a TimeoutError after `seconds` in which no part of the reply came.
 * @param {typeof globalThis.fetch} fetch
 * @param {string} url
 * @param {RequestInit} init
 * @param {number} seconds
 * @param {AbortSignal | undefined} signal
 * @returns {Promise<Reply>}
 */
export async function exchange(fetch, url, init, seconds, signal) {
  const controller = new AbortController();
  const abort = () => controller.abort(signal?.reason);
  const timeOut = () =>
    controller.abort(new DOMException(`${seconds} s of silence`, "TimeoutError"));
  const startTimer = () => setTimeout(timeOut, Math.min(1000 * seconds, LONGEST_TIMER_MS));
  let timer = startTimer();
  signal?.addEventListener("abort", abort);
  try {
    const { status, headers, body } = await fetch(url, { ...init, signal: controller.signal });
    const chunks = [];
    const reader = body?.getReader();
    for (let read; (read = await reader?.read()) && !read.done;) {
      chunks.push(read.value);
      clearTimeout(timer);
      timer = startTimer();
    }
    return { status, headers, bytes: joined(chunks) };
  } finally {
    clearTimeout(timer);
    signal?.removeEventListener("abort", abort);
  }
}

/**
 * Rejects with the signal's reason as soon as it is aborted.
 * @param {number} seconds
 * @param {AbortSignal | undefined} signal
 * @returns {Promise<void>}
 */
export function sleep(seconds, signal) {
  return new Promise((resolve, reject) => {
    signal?.throwIfAborted();
    const end = () => {
      clearTimeout(timer);
      signal?.removeEventListener("abort", end);
      if (signal?.aborted) reject(signal.reason);
      else resolve();
    };
    const timer = setTimeout(end, Math.min(1000 * seconds, LONGEST_TIMER_MS));
    signal?.addEventListener("abort", end);
  });
}

/**
 * A copy that starts its own buffer, so that it can be viewed as floats.
 * @param {Uint8Array[]} chunks
 */
export function joined(chunks) {
  const bytes = new Uint8Array(chunks.reduce((sum, chunk) => sum + chunk.length, 0));
  let offset = 0;
  for (const chunk of chunks) {
    bytes.set(chunk, offset);
    offset += chunk.length;
  }
  return bytes;
}
