"""The step counts of a new search's jobs.

Distillation is sized by the teacher's training, so that a search costs a similar fraction of it on any data set.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

from ghostgraft.orchestrator.config.schedule import Schedule
from ghostgraft.orchestrator.config.schema import SearchConfig
from ghostgraft.orchestrator.objectives.recovery import FINALIST_ROUNDS

_SCRATCH_RUNG_FRACTIONS = (0.25, 0.5, 1.0)  # of a whole training, at which each rung ends


@dataclass(frozen=True)
class ScheduleBuilder:
    """Builds the schedules of a search with `config`, whose teacher trains for `epoch_count` epochs."""

    config: SearchConfig
    epoch_count: int
    steps_per_epoch: int

    @property
    def _training_steps(self) -> int:
        return self.epoch_count * self.steps_per_epoch

    def build_scratch_schedule(self, *, fits_blocks: bool) -> Schedule:
        """Split one training into rungs.

        `fits_blocks` adds steps for fitting replacement blocks, which only measurements before the first round need.
        """
        rung_ends = sorted({math.ceil(fraction * self._training_steps) for fraction in _SCRATCH_RUNG_FRACTIONS})
        rung_steps = tuple(end - start for start, end in pairwise([0, *rung_ends]))
        return self._build_schedule(rung_steps, finalist_steps=0, reduction_factor=3, fits_blocks=fits_blocks)

    def build_front_schedule(self) -> Schedule:
        # A longer training leaves more accuracy to lose, but the distillation that recovers it grows much more slowly.
        if self.config.strategy == "progressive":
            round_fraction = min(9 / math.sqrt(self._training_steps), 1 / 3)
            round_steps = self._scale_steps(round_fraction, min_steps=60, max_steps=5000)
            schedule = self._build_schedule((round_steps,), FINALIST_ROUNDS * round_steps, reduction_factor=1)
            return schedule.model_copy(update={"balances_steps": True})
        finalist_fraction = min(20 / math.sqrt(self._training_steps), 1 / 2)
        short_steps, medium_steps, finalist_steps = (
            self._scale_steps(finalist_fraction * ratio, min_steps=round(200 * ratio), max_steps=20_000)
            for ratio in (0.08, 0.3, 1)
        )
        if self.config.strategy == "ladder":
            return self._build_schedule((0, short_steps, medium_steps), finalist_steps, reduction_factor=2)
        return self._build_schedule((0, short_steps), finalist_steps, reduction_factor=8)

    def build_scalarized_schedule(self) -> Schedule:
        short_steps = self._scale_steps(1 / 100, min_steps=10, max_steps=300)
        finalist_steps = self._scale_steps(1 / 4, min_steps=100, max_steps=5000)
        return self._build_schedule((0, short_steps), finalist_steps, reduction_factor=8)

    def _build_schedule(
        self, rung_steps: tuple[int, ...], finalist_steps: int, reduction_factor: int, fits_blocks: bool = True
    ) -> Schedule:
        return Schedule(
            steps_per_epoch=self.steps_per_epoch,
            training_steps=self._training_steps,
            block_fitting_steps=self._scale_steps(1 / 2, min_steps=200, max_steps=600) if fits_blocks else 0,
            rung_steps=rung_steps,
            finalist_steps=finalist_steps,
            reduction_factor=reduction_factor if self.config.early_stopping else 1,
        )

    def _scale_steps(self, training_fraction: float, min_steps: int, max_steps: int) -> int:
        steps = min(max(training_fraction * self._training_steps, min_steps), max_steps)
        return math.ceil(self.config.effort * steps)
