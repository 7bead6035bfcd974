"""What a step says besides its tensors: in its JSON body, or in its query string."""

import math
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from gradwire.protocol.codecs import BLOCK
from gradwire_service.optim.options import with_exponent_read

MOST_PARTS, MOST_SHARDS = 4096, 256
UPLOAD_PATTERN = r"^[A-Za-z0-9]{1,32}$"


def _nan_for_na(given: Any) -> Any:
    return math.nan if given == "NA" else given  # As R writes it.


Whole = Annotated[int, Field(ge=0, le=2**53), BeforeValidator(with_exponent_read)]
PointCount = Annotated[int, Field(ge=2, le=10**6), BeforeValidator(with_exponent_read)]
FloatOrNaN = Annotated[float, Field(allow_inf_nan=True), BeforeValidator(_nan_for_na)]
PartCount = Annotated[int, Field(ge=1, le=MOST_PARTS)]
Shard = Annotated[int, Field(ge=0, lt=MOST_SHARDS)]
PartSize = Annotated[
    int, Field(gt=0, le=2**40, multiple_of=BLOCK), BeforeValidator(with_exponent_read)
]


class StepFields(BaseModel):
    """All of a step but its tensors."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    lr: float | None = Field(
        None, ge=0, allow_inf_nan=False, description="A rate, which the schedule does not scale."
    )
    optimizer: dict[str, Any] | None = Field(None, description="Other options of the optimizer.")
    groups: list[dict[str, Any]] | None = Field(None, description="Options for each group.")
    step: Whole | None = Field(
        None, description="From the last reply, 0 at first. It makes the call exactly-once."
    )
    stamp: str | None = Field(
        None, max_length=64, description="From the same reply. It reveals a store that lost data."
    )
    worker: str | None = Field(None, min_length=1, description="Who sends.")
    weight: float = Field(
        1.0, ge=0, le=1e15, allow_inf_nan=False, description="Such as the size of the batch."
    )
    loss: FloatOrNaN | None = Field(None, description='For history and schedules. May be "NaN".')
    wait: bool = Field(
        True, description="If false, reply at once and without tensors (population, async)."
    )


class RawFields(StepFields):
    """The query string beside a binary body."""

    skip: str = Field("", description="Places in `layout` that a raw body leaves out: `0,4-7`.")
    exact: str = Field("", description="Places in `layout` that a lossy body holds without loss.")
    upload: str | None = Field(None, pattern=UPLOAD_PATTERN, description="Commits these parts.")
    part_size: PartSize | None = Field(None, description="The values in each part.")
    clip_norm: float | None = Field(
        None, ge=0, description="The gradient's norm, for previews under `clip.norm`."
    )
    duplex: Literal["params"] | None = Field(None, description="Asks for previews of parameters.")
    previewed: bool = Field(False, description="The caller holds a preview of each part.")
    parts: PartCount | None = Field(None, description="So many parts are in this one body.")
    shard: Shard | None = Field(None, description="The slice that a part is of.")
    rows: bool = Field(False, description="Each slice is one file, which may have sparse rows.")
    replicas: str | None = Field(
        None,
        pattern=r"^[0-9a-f]{0,32}(,[0-9a-f]{0,32}){0,255}$",
        description="Commits slices: the Gradwire-Replica that answered each one's parts.",
    )


class SliceFields(BaseModel):
    """The query string that asks for one slice's values."""

    model_config = ConfigDict(extra="forbid")

    of: Literal["deltas", "params"] = Field("params", description="The deltas led to this step.")
    stamp: str | None = Field(None, max_length=64, description="A step's; by default the latest.")
    exact: str = Field("", description="As for the caller's gradient.")


class RoundPartFields(BaseModel):
    """The query string that asks for a part of a sync round's deltas."""

    model_config = ConfigDict(extra="forbid")

    step: Whole = Field(description="The step that the round's gradients are sent with.")
    part_size: PartSize = Field(description="The values in each part.")
    skip: str = Field("", description="As for the caller's gradient.")
    exact: str = Field("", description="As for the caller's gradient.")
    parts: PartCount | None = Field(None, description="Asks for so many, as one streamed body.")
    shard: Shard | None = Field(None, description="The slice that the part is of.")
