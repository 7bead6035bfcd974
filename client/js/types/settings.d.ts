// The protocol's documents, under the protocol's names.

export type Dtype = "float32" | "float64";

/** An optimizer, schedule, aggregator or codec, with its options. */
export interface Named {
  name?: string;
  [option: string]: unknown;
}

/** A number for all the values, or an array that broadcasts. Null or infinity is no bound. */
export type Bound = number | null | Float32Array | Float64Array | readonly Bound[];

/**
 * `[low, high]` by name or pattern. For a lone tensor, also one pair for all its values, or a list
 * with a pair for each.
 */
export type Bounds =
  | { readonly [nameOrPattern: string]: readonly Bound[] | null }
  | readonly (number | null)[]
  | readonly (readonly (number | null)[] | null)[];

export interface Stop {
  gtol?: number | null;
  ftol?: number | null;
  max_steps?: number | null;
}

export interface Workers {
  mode?: "sync" | "async" | "ssp" | "population";
  count?: number;
  quorum?: number | null;
  grace_seconds?: number;
  timeout_seconds?: number | null;
  max_lead?: number;
  max_staleness?: number | null;
  staleness_scaling?: "none" | "inverse" | "inverse_sqrt";
}

/** In a change, a null removes its key. */
export type Tags = readonly string[] | Readonly<Record<string, string | number | boolean | null>>;

/** A value that JSON cannot hold. `Number` turns it into one. */
export type NotFinite = "NaN" | "Infinity" | "-Infinity";

/** In a change, objects merge, lists replace and null resets. */
export interface Settings {
  optimizer?: string | Named | null;
  schedule?: string | Named | null;
  groups?: readonly (Named & { match: string | readonly string[] })[] | null;
  bounds?: Bounds | null;
  stop?: Stop | null;
  clip?: { each?: number | null; value?: number | null; norm?: number | null } | null;
  privacy?: { noise_multiplier?: number; delta?: number } | null;
  accumulate?: number | null;
  reduce?: string | Named | null;
  ema?: number | null;
  workers?: Workers | null;
  /** This client's own steps are never compressed. */
  wire?: string | Named | null;
  shards?: number | null;
  ttl_seconds?: number | null;
  tags?: Tags | null;
}

export interface PlacedTensor {
  name: string;
  shape: number[];
  /** In values, not bytes. */
  offset: number;
}

export interface Member {
  name: string;
  step: number | null;
  gradients: number;
  staleness: number | null;
  heard_at: number;
  state: "active" | "waiting" | "ahead" | "silent" | "left" | "away";
}

export interface SessionSummary {
  id: string;
  optimizer: string;
  mode: "sync" | "async" | "ssp" | "population" | null;
  dtype: Dtype;
  parameters: number;
  step: number;
  /** The latest update's, if it had a finite one. */
  loss: number | null;
  /** The latest loss that was sent. */
  last_loss: { step: number; value: number | null; not_finite: NotFinite | null } | null;
  tags: Tags | null;
  steps_per_second: number | null;
  stepped_at: number | null;
  /** When the open round's first gradient came. */
  round_began_at: number | null;
  created_at: number;
  updated_at: number;
}

export interface SessionInfo extends Settings, Omit<SessionSummary, "optimizer" | "tags"> {
  optimizer: Named;
  schedule: Named;
  groups: (Named & { match: string[] })[];
  tags: Tags | null;
  layout: PlacedTensor[];
  /** With `shards`: where each slice lies, as offsets in the layout. */
  slices?: { start: number; stop: number }[];
  ordered: boolean;
  has_params: boolean;
  stamp: string;
  updates: number;
  accumulated: number;
  /** The learning rate of the next update. */
  lr: number | null;
  /** The rate that the latest gradient brought with it, which overrides the schedule. */
  caller_lr: number | null;
  /** False if a solver chooses its own steps. */
  takes_lr: boolean;
  /** Whether every tensor is in a group with a rate of its own. */
  lr_is_unused: boolean;
  /** The history's latest step. A resume sets it back, while `step` never goes back. */
  history_step: number;
  /** Both are null with `privacy`. */
  bytes_in: number | null;
  bytes_out: number | null;
  roster: { members: Member[]; waiting_for: string[]; unseen: number } | null;
  /** With `privacy`: what the session has spent so far. */
  privacy_spent?: { epsilon: number | null; delta: number };
  /** With `stop` or a solver, from the first step on. */
  status?: {
    steps: number;
    best_loss: number | null;
    done: boolean;
    converged: boolean | null;
    reason: string | null;
  } | null;
}

/** The finite values of one quantity in a stretch, and a count of the others. */
export interface Summary {
  count: number;
  mean: number | null;
  min: number | null;
  max: number | null;
  not_finite: number;
}

/** The values at one step. A null was not sent, unless `not_finite` has its key. */
export interface HistoryPoint {
  step: number;
  time: number;
  loss: number | null;
  metric: number | null;
  lr: number | null;
  grad_norm: number | null;
  update_norm: number | null;
  staleness: number | null;
  metrics?: Record<string, number | null>;
  /** By key, such as "loss" or "metrics.accuracy". */
  not_finite?: Record<string, NotFinite>;
  /** Present if this point stands for several. `values` has the same keys as `not_finite`. */
  stretch?: { first: number; last: number; count: number; values: Record<string, Summary> };
}

/** By name. Each option is a JSON Schema with its `default`. */
export type Catalogue = Record<
  string,
  { description: string; options: Record<string, Record<string, unknown>> }
>;
