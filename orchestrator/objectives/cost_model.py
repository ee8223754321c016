"""A linear model of a plan's cost under the objective, which needs no network to be built."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.optimize import nnls

from ghostgraft.search_spaces.plan import Plan
from ghostgraft.search_spaces.space import Space

_PARAMS_COEFFICIENTS = (1, 0, 0, 0, 0)
_FLOPS_COEFFICIENTS = (0, 1, 0, 0, 0)


@dataclass(frozen=True)
class CostModel:
    """Called with a plan, it returns the plan's cost divided by the baseline's.

    Attributes:
        space: Gives the `CostVector` of a plan.
        coefficients: One for each element of a `CostVector`, or for each latency feature, followed by the intercept.
        baseline_ms: The baseline's latency, if the cost is latency.
        min_latency_ms: The lowest latency that was measured, which includes that of the smallest plan.
    """

    space: Space
    coefficients: tuple[float, ...]
    baseline_ms: float | None = None
    min_latency_ms: float | None = None

    @classmethod
    def from_size(cls, space: Space, objective: str) -> Self:
        """Count parameters in `space` if `objective` is "params", and FLOPs otherwise."""
        coefficients = _PARAMS_COEFFICIENTS if objective == "params" else _FLOPS_COEFFICIENTS
        return cls(space, coefficients)._normalize_to_baseline()

    @classmethod
    def from_speedups(cls, space: Space, speedups: Mapping[Plan, float], baseline_ms: float) -> Self:
        """Fit a latency model by non-negative least squares on the relative error.

        Args:
            space: The space of the plans.
            speedups: The measured speed-up of some plans.
            baseline_ms: The baseline's measured latency.
        """
        samples = {Plan(): 1, **speedups}
        features = np.array(
            [np.array([*space.compute_latency_features(plan), 1]) * speedup for plan, speedup in samples.items()]
        )
        feature_scales = features[0].clip(min=1e-12)
        coefficients = nnls(features / feature_scales, np.ones(len(features)))[0] / feature_scales
        min_latency_ms = baseline_ms / max(samples.values())
        return cls(space, tuple(coefficients.tolist()), baseline_ms, min_latency_ms)._normalize_to_baseline()

    def __call__(self, plan: Plan) -> float:
        compute_features = self.space.compute_latency_features if self.baseline_ms else self.space.compute_cost
        features = (*compute_features(plan), 1)
        return sum(coefficient * feature for coefficient, feature in zip(self.coefficients, features, strict=True))

    def estimate_latency(self, plan: Plan) -> dict[str, float]:
        """Return the `latency_ms` and `speedup` columns of a trial of `plan`, or nothing if the cost is not latency."""
        if not self.baseline_ms:
            return {}
        cost_ratio = self(plan)
        return {"latency_ms": self.baseline_ms * cost_ratio, "speedup": 1 / cost_ratio}

    def _normalize_to_baseline(self) -> Self:
        baseline_cost = self(Plan())
        return replace(self, coefficients=tuple(coefficient / baseline_cost for coefficient in self.coefficients))
