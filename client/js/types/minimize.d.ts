import type { Client, CreateOptions, Gradient, Tensor, Urls } from "./index.js";

/** A loss that is NaN or infinite means "too far", and needs no gradient. */
export type Evaluation<P> =
  | { loss: number; gradient?: Gradient<P>; hessian?: Tensor }
  | readonly [loss: number, gradient?: Gradient<P>, hessian?: Tensor]
  | number;

/** It is given a copy of the point, in the form of the start. */
export type Objective<P> = (x: P) => Evaluation<P> | PromiseLike<Evaluation<P>>;

export interface Progress<P> {
  x: P;
  /** The loss at `x`. */
  loss: number;
  /** How often the function has been called. */
  evaluations: number;
}

export interface Minimum<P> extends Progress<P> {
  /** False if the solver gave up. `x` is the best point that was evaluated, either way. */
  converged: boolean;
  reason: string;
}

export interface MinimizeOptions<P> extends Omit<CreateOptions, "id" | "worker" | "workers"> {
  /** Converged once no component of the projected gradient is larger. By default 1e-5. */
  gtol?: number | null;
  /** Converged once the loss falls by less than this, relative to its size. */
  ftol?: number | null;
  /** The most evaluations. By default 10,000. */
  maxSteps?: number | null;
  /** Called after each evaluation. It may return false to stop. */
  onStep?: (progress: Progress<P>) => unknown;
  /** The client to use, or else one is made from `url` and `token`. */
  client?: Client;
  url?: Urls;
  token?: string;
}

/**
 * Minimizes a function from `x0`, which is not changed. The optimizer is `lbfgs` by default, or
 * `newton` if the function gives a Hessian. The session is deleted however the run ends.
 */
export function minimize<P extends object>(
  objective: Objective<NoInfer<P>>,
  x0: P,
  options?: MinimizeOptions<NoInfer<P>>,
): Promise<Minimum<P>>;
