"""The number of training steps in each job of a run. The aliases are the keys in run.json."""

import math
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

_MIN_CHECKPOINT_INTERVAL = 150  # steps
_MIN_PROMOTIONS = 2


class TrainingSchedule(BaseModel):
    """The length of one full training."""

    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)

    steps_per_epoch: Annotated[int, Field(alias="epoch")]
    training_steps: Annotated[int, Field(alias="training")]

    @property
    def epoch_count(self) -> int:
        return self.training_steps // self.steps_per_epoch


class Schedule(TrainingSchedule):
    """A search's schedule: the teacher's training, and the successive halving of each round."""

    block_fitting_steps: Annotated[int, Field(alias="prepare")]
    rung_steps: Annotated[tuple[int, ...], Field(alias="rungs")]  # what each rung adds to the previous one
    finalist_steps: Annotated[int, Field(alias="finish")]  # one more rung, after the last round
    reduction_factor: Annotated[int, Field(alias="cut")]  # one in this many candidates is promoted
    balances_steps: bool = False  # whether concurrent jobs get equal work, and so a smaller student more steps

    @property
    def last_rung(self) -> int:
        return len(self.rung_steps) - 1

    def get_teacher_intervals(self) -> list[range]:
        """Split the teacher's steps into intervals of whole epochs. It is evaluated and saved after each."""
        interval_steps = math.ceil(_MIN_CHECKPOINT_INTERVAL / self.steps_per_epoch) * self.steps_per_epoch
        starts = range(0, self.training_steps, interval_steps)
        return [range(start, min(start + interval_steps, self.training_steps)) for start in starts]

    def count_promotions(self, candidate_count: int) -> int:
        """Return how many of a rung's `candidate_count` candidates are promoted to the next rung."""
        promotion_count = math.ceil(candidate_count / self.reduction_factor)
        return min(max(promotion_count, _MIN_PROMOTIONS), candidate_count)
