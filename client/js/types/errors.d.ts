/** The base of every error but an abort, which rejects with its signal's reason. */
export class GradwireError extends Error {
  constructor(
    message: string,
    more?: { status?: number; code?: string; facts?: Record<string, any>; cause?: unknown },
  );
  /** The HTTP status. */
  status: number;
  /** The protocol's code, such as "step-conflict". */
  code: string;
  /** The problem's other members, such as `step`, `limit` or `missing`. */
  facts: Record<string, any>;
}

/** The request changed nothing, and sending it again would not help. */
export class Refused extends GradwireError {}
/** The token is missing, unknown, expired or revoked. A step that was waiting may still count. */
export class Unauthorized extends Refused {}
/** The token may not do this, or the Host or Origin is not one that the service answers. */
export class Forbidden extends Refused {}
/** No such session, worker or route. */
export class NotFound extends Refused {}
/** The call does not fit the session as it now is. */
export class Conflict extends Refused {}
/** Another caller has stepped. `load()` goes on from the session's parameters. */
export class StepConflict extends Conflict {}
/** The store has lost steps that it had acknowledged. `load()` goes on from what it has. */
export class LostData extends Conflict {}
/** The request is past a limit, which `facts.limit` names. */
export class TooLarge extends Refused {}
/** An option or a tensor has a value that cannot be used. */
export class Invalid extends Refused {}

/** The service could not answer within the client's patience. The call is safe to repeat. */
export class Unavailable extends GradwireError {}
/** The body stopped arriving. */
export class UploadStalled extends Unavailable {}
/** A plug-in's code failed on the service. */
export class PluginFailed extends Refused {}
/** The service has too much in flight. */
export class Overloaded extends Unavailable {}
/** The wait for other workers timed out. `facts.missing` names those that are known. */
export class WorkersMissing extends Unavailable {}
/** The store has no room. */
export class StoreFull extends Unavailable {}
/** No reply came from the service. */
export class Unreachable extends Unavailable {}
