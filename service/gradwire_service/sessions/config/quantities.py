"""Types that several settings share."""

from typing import Annotated

from pydantic import BeforeValidator, Field

Count = Annotated[int, Field(ge=1, le=2**31)]
Seconds = Annotated[float, Field(ge=0, le=1e9)]
IN_ANY_CASE = BeforeValidator(lambda given: given.lower() if isinstance(given, str) else given)
