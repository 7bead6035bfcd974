// Every way that a call can fail. They have the names and the ancestry of the Python client's.

export class GradwireError extends Error {
  static status = 500;
  static code = "internal-error";

  /**
   * @param {string} message What was wrong, and how to fix it.
   * @param {{status?: number, code?: string, facts?: Record<string, any>, cause?: unknown}} [more]
   */
  constructor(message, { status, code, facts = {}, ...options } = {}) {
    super(message, options);
    this.name = new.target.name;
    this.status = status ?? new.target.status;
    this.code = code ?? new.target.code;
    this.facts = facts;
  }
}

/** The request changed nothing, and sending it again would not help. */
export class Refused extends GradwireError {
  static status = 400;
  static code = "bad-request";
}

export class Unauthorized extends Refused {
  static status = 401;
  static code = "unauthorized";
}

export class Forbidden extends Refused {
  static status = 403;
  static code = "forbidden";
}

export class NotFound extends Refused {
  static status = 404;
  static code = "not-found";
}

export class Conflict extends Refused {
  static status = 409;
  static code = "conflict";
}

export class StepConflict extends Conflict {
  static code = "step-conflict";
}

export class LostData extends Conflict {
  static code = "lost-data";
}

export class TooLarge extends Refused {
  static status = 413;
  static code = "too-large";
}

export class Invalid extends Refused {
  static status = 422;
  static code = "invalid";
}

/** The service cannot answer now. Sending the same request again is safe. */
export class Unavailable extends GradwireError {
  static status = 503;
  static code = "unavailable";
}

export class PluginFailed extends Refused {
  static status = 500;
  static code = "plugin-failed";
}

export class UploadStalled extends Unavailable {
  static status = 408;
  static code = "upload-stalled";
}

export class Overloaded extends Unavailable {
  static status = 429;
  static code = "overloaded";
}

export class WorkersMissing extends Unavailable {
  static code = "workers-missing";
}

export class StoreFull extends Unavailable {
  static status = 507;
  static code = "store-full";
}

export class Unreachable extends Unavailable {
  static code = "unreachable";
}
