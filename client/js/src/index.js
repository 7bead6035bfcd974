export { Client } from "./client.js";
export * from "./errors.js";
export { minimize } from "./minimize.js";
