"""The bodies and query strings of the routes. Replies are built elsewhere, and tested to fit."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, RootModel, WithJsonSchema

from gradwire_service.api.names import NAME_PATTERN, NO_NAME
from gradwire_service.sessions import (
    MOST_SHARDS,
    FloatOrNaN,
    MetricName,
    NotFinite,
    Options,
    PointCount,
    Role,
    RollActionKind,
    Settings,
    StepFields,
    Tags,
    TokenRole,
    Whole,
    advice_on_option,
    creation,
)

_LISTS = {"type": "array", "items": {}}
_ROWS = {
    "type": "object",
    "properties": {"indices": {"type": "array", "items": {"type": "integer"}}, "values": _LISTS},
    "required": ["indices", "values"],
}
_DENSE = {"anyOf": [_LISTS, {"type": "number"}], "description": "Nested lists, or flat row-major."}
_SPARSE = {"anyOf": [_LISTS, {"type": "number"}, _ROWS, {"type": "null"}]}

Tensor = Annotated[Any, WithJsonSchema(_DENSE)]
Tensors = Annotated[Any, WithJsonSchema({"type": "object", "additionalProperties": _DENSE})]
Gradients = Annotated[Any, WithJsonSchema({"type": "object", "additionalProperties": _SPARSE})]
Id = Annotated[str, Field(pattern=creation.ID_PATTERN)]
_OWNER = f"(?:{NAME_PATTERN}|{NO_NAME})"
Owner = Annotated[str, Field(pattern=f"^{_OWNER}$")]
Dtype = Literal["float32", "float64"]
Duplex = Literal["deltas", "round", "params"]


def _example(**example: Any) -> ConfigDict:
    return ConfigDict(json_schema_extra={"examples": [example]})


class _Query(BaseModel, extra="forbid"):
    pass


class Paging(_Query):
    after: str = Field(
        "", pattern=r"^[A-Za-z0-9._-]{0,128}$", description="The last page's `next`."
    )
    limit: int = Field(100, ge=1, le=1000)
    search: str = Field(
        "", max_length=512, description="Words that the id, optimizer, mode or tags must contain."
    )


class PagingOfOwners(Paging):
    after: str = Field(
        "",
        pattern=f"^(?:{_OWNER}/[A-Za-z0-9._-]{{1,128}})?$",
        description="The last page's `next`.",
    )
    owner: Owner | None = Field(None, description="Only this name's, or with `-` those of no name.")


class Range(_Query):
    first: Whole = Field(0, description="The first step, as the history counts them.")
    last: Whole = Field(2**53, description="The last step.")
    points: PointCount = Field(1000, description="The most for the updates, and for each metric.")


class Meant(_Query):
    created_at: float | None = Field(
        None,
        allow_inf_nan=False,
        description="The session's, with all its digits. A later one of that id then gives 404.",
    )


class DryRun(_Query):
    dry_run: bool = Field(False, description="Reply as the change would, and change nothing.")


class View(_Query):
    view: Literal["train", "eval", "best"] = Field(
        "train", description="`eval` is the point to ship, and `best` the one of the lowest loss."
    )


class Initial(_Query):
    initial: bool = Field(False, description="Do nothing if the session has parameters.")


class Replace(_Query):
    replace: bool = Field(False, description="Restore over a session that exists.")
    shards: int | None = Field(None, ge=1, le=MOST_SHARDS, description="In place of the file's.")


class WeightsFile(BaseModel):
    """Beside a file of weights. Any other setting may be here too, as JSON or a bare word."""

    id: Id | None = Field(None, description="With a file: by default, unguessable.")
    optimizer: str | None = Field(None, description="With a file: a name, or JSON with options.")
    lr: float | None = Field(None, description="With a file: the optimizer's learning rate.")
    dtype: Dtype | None = Field(None, description="With a file: float32, unless it has float64.")
    exclude: str | None = Field(None, description="With a file: patterns of tensors to leave out.")


class Creation(Settings):
    model_config = _example(id="demo", optimizer={"name": "adam", "lr": 0.1}, params={"w": [1, 2]})

    id: Id | None = Field(None, description="By default, unguessable.")
    params: Tensors = None
    shapes: list[creation.NamedShape] | dict[str, creation.Dimensions] | None = Field(
        None, description="As a list, it also fixes the order, which raw bodies need."
    )
    dtype: Dtype = "float64"


class Changes(BaseModel):
    """Any settings of a creation, apart from `id`, `params`, `shapes` and `dtype`."""

    model_config = _example(optimizer={"lr": 0.01})

    next_lr: float | None = Field(
        None, ge=0, description="Sets the optimizer's `lr` so that the next update uses this rate."
    )


class Fork(Changes):
    """The copy's `id`, and any settings to change."""

    model_config = _example(id="copy", optimizer={"lr": 0.01})

    id: Id | None = None


class Reassignment(Options):
    model_config = _example(owner="vision")

    owner: Owner = Field(description="A name that has a token, or `-` for none.")
    id: Id | None = Field(None, description="By default, the one that it has.")
    created_at: float | None = Field(None, description="If given, only the session made then.")


class StepBody(StepFields, Options):
    model_config = _example(step=0, grads={"w": [0.5, -0.5]})

    grads: Gradients = Field({}, description="An absent or null tensor is skipped.")
    hessian: Tensor = Field(None, description="For `newton`: n by n over the flat layout.")

    @classmethod
    def advice_on(cls, unknown_key: str) -> str:
        return advice_on_option(unknown_key) or super().advice_on(unknown_key)


class NewParams(Options):
    model_config = _example(params={"w": [1, 2]})

    params: Tensors
    step: int | None = Field(None, description="Ignored, so that a GET's reply can be sent back.")
    stamp: str | None = Field(None, description="Ignored too.")
    replaced_at: int | None = Field(None, description="Ignored too.")
    loss: float | None = Field(None, description="Ignored too.")


class Metric(Options):
    model_config = _example(name="accuracy", value=0.9)

    name: MetricName | None = Field(None, description="A session also has one metric with none.")
    value: FloatOrNaN
    report: Whole | None = Field(
        None, description="Numbers the calls for this name from 0; a repeat counts once."
    )


class Closing(Options):
    model_config = _example(step=0)

    step: Whole = Field(description="The step that the round's gradients were sent with.")


class Closed(BaseModel):
    step: int = Field(description="The session's. It is still the same if the round was empty.")


class Caller(_Query):
    worker: str = Field(min_length=1)
    token: str = Field(pattern=r"^[A-Za-z0-9]{1,32}$", description="New for each process.")


class Listening(Caller):
    wait: bool = Field(False, description="Wait up to 20 s for the worker to be called.")


class RollRequest(Caller):
    model_config = _example(worker="0", token="5be2d37a", action="start")

    action: RollActionKind


class Roll(BaseModel):
    is_current: bool = Field(description="Whether this token is that of the worker's last start.")
    is_called: bool = Field(description="Whether it should `answer`.")
    role: Role = Field(description="A follower's options do not count.")
    team: Literal["training", "restarted", "unknown"] = Field(description="What the others do.")
    silent: list[str] = Field(description="The workers that have yet to answer its call.")
    gone: list[str] = Field(description="Those that served, and have left or cannot be asked.")
    followers: list[str] = Field(description="Those that restarted too, and joined the old run.")
    first: Literal["alive", "silent", "gone"] = Field(description="The first process to start.")
    is_round_stale: bool = Field(description="Whether a dead worker's gradient may be waiting.")
    restored_at_step: int = Field(description="The step that the latest restore led to, or 0.")


_NEXT_RATE = "The learning rate of the next update. Null if a plug-in's schedule fails there."
_REPLACED_AT = "If gradients are lossy: the step when the parameters were last replaced, if any."


class Position(BaseModel):
    step: int = Field(description="Send it with the next gradient.")
    stamp: str = Field(description="Send it too.")


class StepReply(BaseModel):
    model_config = _example(
        step=1, deltas={"w": [-0.1, 0.1]}, stamp="4f0c9a1be2d37a58", applied=True, lr=0.1
    )

    step: int = Field(description="Send it with the next gradient.")
    stamp: str | None = Field(None, description="Send it too. Absent with `wait: false`.")
    deltas: Gradients = Field(None, description="Add these to your parameters.")
    params: Tensors = Field(None, description="In place of `deltas`: these replace yours.")
    applied: bool = Field(description="Whether the gradient was used.")
    pending: bool | None = Field(None, description="With `wait: false`: it is in the open round.")
    reason: str | None = Field(None, description="If not, why; or why the run is done.")
    done: bool | None = Field(None, description="With `stop` or a solver: whether the run is over.")
    converged: bool | None = Field(None, description="With `done`: false if the run gave up.")
    lr: float | None = None
    grad_norm: float | None = Field(None, description="Of the combined gradient, before clipping.")
    staleness: int | None = Field(None, description="Updates since the gradient's step.")
    damping: float | None = Field(None, description="What `newton` added to the diagonal.")
    epsilon: float | None = Field(None, description="With `privacy`: what has been spent so far.")
    restarted: bool | None = Field(None, description="The hunt went back to the start.")
    replaced_at: int | None = Field(None, description=f"With `params`. {_REPLACED_AT}")


class Params(Position):
    params: Tensors
    replaced_at: int | None = Field(None, description=_REPLACED_AT)
    loss: float | None = Field(None, description="With `view=best`: the loss there.")


class Replaced(Position):
    applied: bool


class MetricReply(BaseModel):
    step: int
    lr: float | None = Field(description=_NEXT_RATE)


class Status(BaseModel):
    steps: int = Field(description="The evaluations that count against `stop.max_steps`.")
    best_loss: float | None
    done: bool
    converged: bool | None
    reason: str | None


class LastLoss(BaseModel):
    step: int
    value: float | None
    not_finite: NotFinite | None


class Summary(BaseModel):
    id: str
    mode: Literal["sync", "async", "ssp", "population"] | None
    dtype: Dtype
    parameters: int
    step: int
    loss: float | None
    last_loss: LastLoss | None = Field(description="The latest that was sent, and its step.")
    steps_per_second: float | None = Field(description="While it runs, without pauses.")
    created_at: float
    updated_at: float
    stepped_at: float | None
    round_began_at: float | None = Field(description="When the open round's first gradient came.")
    status: Status | None = Field(None, description="With `stop` or a solver, after a step.")


class Listed(Summary):
    optimizer: str
    tags: Tags


class SessionPage(BaseModel):
    sessions: list[Listed]
    next: str | None = Field(description="`after` for the next page, if there is one.")


class Owned(Listed):
    owner: str = Field(description="`-` for a session that was made without tokens.")


class NameList(BaseModel):
    names: list[str]


class OwnedSessionPage(BaseModel):
    sessions: list[Owned]
    next: str | None = Field(description="`after` for the next page, if there is one.")


class PlacedTensor(BaseModel):
    name: str
    shape: list[int]
    offset: int = Field(description="In values, not bytes.")


class Span(BaseModel):
    start: int = Field(description="An offset in the layout.")
    stop: int


class Member(BaseModel):
    name: str
    step: int | None
    gradients: int
    staleness: int | None
    heard_at: float
    state: Literal["active", "waiting", "ahead", "silent", "left", "away"]


class Roster(BaseModel):
    members: list[Member]
    waiting_for: list[str]
    unseen: int = Field(description="How many of `count` the team, or a population's round, lacks.")


class PrivacySpent(BaseModel):
    epsilon: float
    delta: float


class Session(Settings, Summary, Position):
    model_config = ConfigDict(extra="forbid")

    layout: list[PlacedTensor]
    ordered: bool = Field(description="Whether raw bodies and `hessian` can be used.")
    has_params: bool
    updates: int
    accumulated: int = Field(description="Gradients or rounds gathered for the next update.")
    history_step: int = Field(description="`step` as the history counts it, since a resume.")
    settings_digest: str = Field(description="Changes when the settings do.")
    lr: float | None = Field(description=_NEXT_RATE)
    caller_lr: float | None = Field(description="The rate that the last step brought with it.")
    takes_lr: bool = Field(description="False if a solver chooses the steps.")
    lr_is_unused: bool = Field(description="Whether every tensor's group has a rate of its own.")
    bytes_in: int | None = Field(
        description="In the bodies of steps, and of writes of the parameters. Null with `privacy`."
    )
    bytes_out: int | None = Field(description="In their replies, and in reads of the parameters.")
    previews: bool = Field(description="Whether the parts of a step are answered with deltas.")
    duplex: Duplex | None = Field(description="What can come down while the parts of a step go up.")
    slices: list[Span] | None = Field(None, description="With `shards`, in order.")
    slice_duplex: Duplex | None = Field(None, description="`duplex`, for the parts of a slice.")
    roster: Roster | None
    privacy_spent: PrivacySpent | None = Field(None, description="With `privacy`.")


class Spread(BaseModel):
    count: int = Field(description="How many values were finite.")
    mean: float | None
    min: float | None
    max: float | None
    not_finite: int


class Stretch(BaseModel):
    first: int
    last: int
    count: int
    values: dict[str, Spread] = Field(description="By quantity: `loss`, `metrics.accuracy`, ...")


class Point(BaseModel):
    """The values at one step. A null was not sent, unless `not_finite` lists it."""

    step: int
    time: float
    loss: float | None
    metric: float | None
    lr: float | None
    grad_norm: float | None
    update_norm: float | None
    staleness: int | None
    metrics: dict[str, float | None] | None = Field(None, description="Those that have names.")
    not_finite: dict[str, NotFinite] | None = Field(None, description="By quantity.")
    stretch: Stretch | None = Field(None, description="The points that this one stands for.")


class History(BaseModel):
    points: list[Point]
    thinned: bool = Field(description="Whether asking for more `points` would give more.")


class Described(BaseModel):
    description: str
    options: dict[str, dict[str, Any]] = Field(description="Each a JSON Schema, with its default.")


class Catalogue(RootModel[dict[str, Described]]):
    pass


class DescribedRule(Described):
    state: dict[str, Literal["elementwise", "scalar", "summary"]] = Field(
        description="Each slot that the rule can keep for a tensor, besides `step`."
    )


class RuleCatalogue(RootModel[dict[str, DescribedRule]]):
    pass


class TokenRequest(Options):
    model_config = _example(role="worker", worker="phone-7", ttl_seconds=86400) | ConfigDict(
        coerce_numbers_to_str=True
    )

    role: TokenRole = Field(description="A worker sends gradients, and a viewer only reads.")
    worker: str | None = Field(None, min_length=1, description="The only name that it may use.")
    ttl_seconds: float | None = Field(
        None, gt=0, le=1e10, description="By default it lasts as long as the session."
    )


class TokenInfo(BaseModel):
    id: str = Field(description="For revoking it. It is no secret.")
    role: TokenRole
    worker: str | None
    created_at: float
    expires_at: float | None


class NewToken(TokenInfo):
    token: str = Field(description="For `Authorization: Bearer`. It is shown only now.")


class TokenList(BaseModel):
    tokens: list[TokenInfo]


class Usage(BaseModel):
    """A quota is null if the name has none."""

    owner: str
    sessions: int
    max_sessions: int | None
    stored_bytes: int | None = Field(
        description="What the sessions can come to need. Those of no name are not counted."
    )
    max_stored_bytes: int | None
    in_flight_bytes: int = Field(description="In the process that replies.")
    max_in_flight_bytes: int | None


class Health(BaseModel):
    status: Literal["ok"]


class Problem(BaseModel):
    """RFC 9457. A 4xx changed nothing; after a 408, a 429 or a 5xx, send the request again."""

    model_config = _example(
        type="urn:gradwire:invalid",
        title="Invalid",
        status=422,
        detail="There is no tensor 'fc1_weight'; did you mean 'fc1.weight'?",
    )

    type: str
    title: str
    status: int
    detail: str = Field(description="Names the field or tensor, what was wrong and the fix.")
    step: int | None = Field(None, description="The session's, in a `step-conflict`.")
    limit: str | None = Field(None, description="The limit that was passed.")
    missing: list[str] | None = Field(None, description="The workers that were waited for.")
    created_at: float | None = Field(None, description="That of the session with this id, or 0.")
    allow: str | None = Field(None, description="The methods that the route takes.")
