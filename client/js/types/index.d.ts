import type {
  Catalogue,
  Dtype,
  HistoryPoint,
  SessionInfo,
  SessionSummary,
  Settings,
} from "./settings.js";

export * from "./errors.js";
export * from "./minimize.js";
export type * from "./settings.js";

export type Floats = Float32Array | Float64Array;
export type Bytes = Uint8Array | ArrayBuffer;

/** A scalar, a flat array in row-major order, or nested arrays. */
export type Tensor = number | Floats | readonly Tensor[];

/** The sparse gradient of some rows. Only those rows are updated. */
export interface Rows {
  indices: ArrayLike<number> | ArrayLike<bigint>;
  values: Tensor;
}

/** A gradient for parameters of type `P`. A tensor that is left out is skipped. */
export type Gradient<P> = P extends Tensor
  ? Tensor | Rows
  : { readonly [Key in keyof P]?: Gradient<P[Key]> | null };

/** Parameters that the client has allocated: a lone tensor, or flat tensors and scalars by name. */
export type Allocated = Floats | Record<string, Floats | number>;

export type Shapes =
  Record<string, number | readonly number[]> | { name: string; shape: readonly number[] }[];

export interface Abortable {
  /** Aborts the call, and its resends. */
  signal?: AbortSignal;
}

/** One URL, or those of replicas that share a store: an array, or a string with commas. */
export type Urls = string | URL | readonly (string | URL)[];

export interface ClientOptions {
  /** By default GRADWIRE_URL, or else this machine's port 8000. */
  url?: Urls;
  /** The token's secret. By default GRADWIRE_TOKEN. */
  token?: string;
  /** The silence that counts as a lost reply, beyond any wait for workers. By default 60. */
  timeoutSeconds?: number;
  /** For how long a call that keeps failing is sent again. By default 120. */
  patienceSeconds?: number;
  /** The same until the service has answered once. By default 3 at most. */
  firstPatienceSeconds?: number;
  /** In place of the global one, as for a proxy. */
  fetch?: typeof fetch;
}

export interface CreateOptions extends Settings, Abortable {
  /** By default, a random one. */
  id?: string;
  worker?: string | number | null;
  /** The shapes of tensors that are held flat, or of all the tensors if there are no parameters. */
  shapes?: Shapes;
  /** By default float32 if every tensor is in Float32Arrays, and otherwise float64. */
  dtype?: Dtype;
}

export interface OpenOptions<P> extends Abortable {
  worker?: string | number | null;
  /** Arrays to fill and keep up to date, or null for none. By default, new ones. */
  values?: P;
}

export interface RestoreOptions<P> extends OpenOptions<P> {
  id?: string;
  /** Overwrite a session that has this `id`. */
  replace?: boolean;
  /** The shards to split the session into. */
  shards?: number;
}

export interface StepOptions extends Abortable {
  loss?: number;
  /** For `newton`: n by n over all the values, in the order of the tensors. */
  hessian?: Tensor;
  /** The gradient's weight among those that it is combined with, such as its batch size. */
  weight?: number;
  /** This and the next two are for this update only. */
  lr?: number;
  optimizer?: Record<string, unknown>;
  groups?: readonly Record<string, unknown>[];
}

export interface StepReply {
  step: number;
  stamp: string;
  /** Whether the gradient was used. If not, `reason` says why. */
  applied: boolean;
  /** Whether the parameters were replaced, and not added to. */
  replaced: boolean;
  /** Whether `stop` or the solver has ended the run, at the best point. `reason` says why. */
  done: boolean;
  converged: boolean;
  reason?: string;
  lr?: number;
  grad_norm?: number;
  staleness?: number;
  damping?: number;
  /** With `privacy`: what the session has spent so far. */
  epsilon?: number;
  restarted?: boolean;
  /** Only without `values`: add these to your parameters. */
  deltas?: Allocated;
  /** Only without `values`, in place of `deltas`: replace yours with these. */
  params?: Allocated;
}

export interface HistoryOptions extends Abortable {
  /** The first and last steps to include. */
  first?: number;
  last?: number;
  /** About the most points for each series. By default, every step that is kept. */
  points?: number;
}

export type View = "eval" | "best";

/** Creates and finds sessions. It holds no connection, so there is nothing to close. */
export class Client {
  constructor(options?: ClientOptions);
  constructor(url: Urls | undefined, options?: ClientOptions);
  /** Several are joined by commas. */
  readonly url: string;

  /** Creates a session, or joins the one with this `id` and loads its weights into `params`. */
  create<P extends object>(params: P, options?: CreateOptions): Promise<Session<P>>;
  /** Creates a session that never sees the weights. Its steps return `deltas`. */
  create(params: null, options: CreateOptions & { shapes: Shapes }): Promise<Session<null>>;
  /** Attaches to a session that exists, and downloads its parameters. */
  open<P extends object | null = Allocated>(
    id: string,
    options?: OpenOptions<P>,
  ): Promise<Session<P>>;
  /** Makes a session from a checkpoint. */
  restore<P extends object | null = Allocated>(
    checkpoint: Bytes,
    options?: RestoreOptions<P>,
  ): Promise<Session<P>>;
  /** In order of id, all sessions or those whose id, optimizer, mode or tags have each word. */
  list(options?: { search?: string } & Abortable): Promise<SessionSummary[]>;
  optimizers(options?: Abortable): Promise<Catalogue>;
  schedules(options?: Abortable): Promise<Catalogue>;
}

/** The parameters as a session gives them back. */
export type Held<P> = P extends null ? Allocated : P;

/** One caller's handle on a session. Each gradient counts once, however often it is resent. */
export interface Session<P = any> {
  readonly id: string;
  readonly worker: string | null;
  /** The caller's parameters, which each step updates in place. */
  readonly values: P;
  /** False if this caller's `create` made the session, or gave it its first parameters. */
  readonly joined: boolean;
  /** The description, as of the last call that returned it. */
  readonly settings: SessionInfo;
  readonly nextStep: number;
  /** False while a step is under way, or was interrupted and awaits `step` or `settle`. */
  readonly isSettled: boolean;

  /** Sends the gradient at `values`, and updates them. Its buffers may be reused at once. */
  step(gradient: Gradient<Held<P>>, options?: StepOptions): Promise<StepReply>;
  /** Finishes an interrupted step. Gives null if there was none to apply. */
  settle(options?: Abortable): Promise<StepReply | null>;
  /** A copy of the service's parameters, or of the point to evaluate, or of the best so far. */
  params(options?: View | ({ view?: View } & Abortable)): Promise<Held<P>>;
  /** Copies the service's parameters into `values`, and goes on from them. */
  load(options?: Abortable): Promise<Held<P>>;
  /** Replaces the service's parameters, by default with `values`, and keeps the moments. */
  setParams(params?: Held<P>, options?: Abortable): Promise<void>;
  /** Changes settings from the next step on. */
  patch(changes: Settings & Abortable): Promise<SessionInfo>;
  info(options?: Abortable): Promise<SessionInfo>;
  /** Reports a metric. A numbered `report` counts once for each `name`, whoever sends it. */
  metric(
    value: number,
    options?: { name?: string; report?: number } & Abortable,
  ): Promise<{ step: number; lr: number | null }>;
  /** Loss, metrics, rate and norms by step. */
  history(options?: HistoryOptions): Promise<HistoryPoint[]>;
  /** The whole session, as a safetensors file. */
  checkpoint(options?: Abortable): Promise<Uint8Array<ArrayBuffer>>;
  /** Puts this session, and `values`, back to a checkpoint. */
  restore(checkpoint: Bytes, options?: Abortable): Promise<void>;
  /** A copy of this session with its own `values`, and any settings changed. */
  fork(options?: Omit<CreateOptions, "shapes" | "dtype">): Promise<Session<P>>;
  /** Stops the others waiting for this worker, or for the one named. */
  leave(worker?: string | number, options?: Abortable): Promise<void>;
  /** Deletes the session, unless it is gone already. */
  delete(options?: Abortable): Promise<void>;
  /** Makes a token for this session alone. It cannot be shown again. */
  createToken(
    role: TokenInfo["role"],
    options?: { worker?: string | number; ttl_seconds?: number } & Abortable,
  ): Promise<TokenInfo & { token: string }>;
  /** The session's tokens that still work. */
  tokens(options?: Abortable): Promise<TokenInfo[]>;
  /** Ends a token, given its `id` or the token itself. */
  revokeToken(id: string, options?: Abortable): Promise<void>;
}

export interface TokenInfo {
  id: string;
  role: "worker" | "viewer";
  /** The only name that its holder may use. */
  worker: string | null;
  created_at: number;
  expires_at: number | null;
}
