"""Types for the options that several rules share, with their bounds and descriptions."""

from typing import Annotated

from pydantic import Field

Rate = Annotated[float, Field(ge=0, description="Learning rate.")]
WeightDecay = Annotated[float, Field(ge=0, description="Strength of the pull towards zero.")]
Decoupled = Annotated[
    bool, Field(description="Put -lr wd w in the delta, instead of adding wd w to the gradient.")
]
Beta = Annotated[float, Field(ge=0, lt=1)]
Betas = Annotated[
    tuple[Beta, Beta], Field(description="Decay of the averages of the gradient and its square.")
]
Eps = Annotated[float, Field(ge=0, description="Added to the denominator.")]
MomentumFactor = Annotated[float, Field(ge=0, description="Share of momentum kept per step.")]
InitialSquares = Annotated[float, Field(ge=0, le=1e30, description="Where the squares start.")]
EpsInside = Annotated[bool, Field(description="Divide by √(s + eps), as textbooks do.")]
SquareDecay = Annotated[float, Field(ge=0, le=1, description="Decay of the average of squares.")]
