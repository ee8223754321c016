"""The settings of `select`, which delivers a finished search again."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ghostgraft.errors import InputError
from ghostgraft.orchestrator.config.loading import load_config
from ghostgraft.orchestrator.config.schema import SearchConfig

LIMIT_SETTINGS = ("max_drop", "max_latency", "max_params", "confidence")
EXECUTION_SETTINGS = ("data", "address", "workers", "gpus_per_trial", "trial_timeout")


class Selection(BaseModel):
    """What to select by. A limit that is None keeps its value."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    max_drop: float | None = None
    max_latency: float | None = None
    max_params: int | None = None
    confidence: float | None = None
    point: int | None = Field(None, description="The number of a point of the Pareto front, from 1.")

    @property
    def limits(self) -> dict[str, float]:
        return self.model_dump(include=set(LIMIT_SETTINGS), exclude_none=True)

    def check_limits(self, config: SearchConfig) -> None:
        """Raise InputError if a limit is out of range, does not apply to `config`, or conflicts with `point`."""
        load_config(config.model_dump() | self.limits)
        if self.point is not None and (self.max_latency or self.max_params):
            raise InputError("point chooses the model, so max_latency and max_params have no effect. Omit them.")


def parse_select_settings(settings: Mapping[str, Any]) -> tuple[Selection, dict[str, Any]]:
    """Split the keywords of `select` into the selection and the `EXECUTION_SETTINGS`. None counts as not given.

    Raises:
        InputError: A name is not one of those, or a value of the selection has the wrong type.
    """
    given = {name: value for name, value in settings.items() if value is not None}
    allowed_names = (*Selection.model_fields, *EXECUTION_SETTINGS)
    if other_names := sorted(given.keys() - allowed_names):
        raise InputError(f"`select` does not take {other_names[0]!r}. It takes only: {', '.join(allowed_names)}.")
    execution_settings = {name: given.pop(name) for name in EXECUTION_SETTINGS if name in given}
    try:
        return Selection(**given), execution_settings
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"{problem['loc'][0]} is {problem['input']!r}: {problem['msg']}.") from None
