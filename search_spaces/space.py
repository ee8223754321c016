"""A search space as plain data: a model's layers, the options at each, and the cost of any plan.

Runs store a `Space` in run.json, so the names of its fields, and of those of `Layer` and `LayerCost`, must not change.
"""

import math
from collections.abc import Collection, Iterator
from functools import cached_property

from pydantic import BaseModel

from ghostgraft.errors import InputError
from ghostgraft.search_spaces.head_spec import HeadSpec
from ghostgraft.search_spaces.plan import (
    ACTIVATION,
    IMGSZ,
    LEVELS,
    REG_MAX,
    Choice,
    Plan,
    Site,
    is_pruning,
    split_choice,
)

# Parameters, GFLOPs, millions of activations that convolutions write, and convolutions. Latency is estimated from it.
CostVector = tuple[float, float, float, float]


class Size(BaseModel, frozen=True):
    params: int  # before BatchNorm is fused
    gflops: float


class LayerCost(Size, frozen=True):
    """The cost of a layer under one option, for the input that it has in the baseline model."""

    values: float = 0.0  # millions of activations that its convolutions write
    convs: int = 0
    width: int | None = None  # its output channels; None if they equal its input channels
    growth: tuple[CostVector, ...] = ()  # polynomial coefficients in the change of input channels, linear term first

    def compute_cost(self, added_channels: int) -> CostVector:
        """The cost with `added_channels` more input channels than in the baseline. Pruning makes that negative."""
        params = float(self.params)
        gflops = self.gflops
        activations = self.values
        if added_channels:
            for power, coefficients in enumerate(self.growth, start=1):
                scale = added_channels**power
                params += coefficients[0] * scale
                gflops += coefficients[1] * scale
                activations += coefficients[2] * scale
        return params, gflops, activations, self.convs


class Layer(BaseModel, frozen=True):
    """A layer of the baseline model, or a level of its head."""

    kind: str
    size: LayerCost  # with no option applied
    options: dict[str, LayerCost] = {}
    sources: tuple[int, ...] = ()  # the indices of the layers that feed it
    inputs: int = 0  # its input channels in the baseline model


class InspectedLayer(Size, frozen=True):
    index: int
    kind: str
    options: list[str]
    option: str | None  # the one that the plan chooses


class Inspection(Size, frozen=True):
    """The size of a model under a plan, in total and by layer."""

    plan: str
    baseline_params: int
    layers: list[InspectedLayer]
    sites: dict[str, list[str]]  # the options of the sites that are not layers


class Space(BaseModel, frozen=True):
    """The options at each site of one model, with enough measurements to compute a plan's cost without torch."""

    layers: list[Layer]
    heads: dict[str, Layer] = {}  # the levels of the last layer, whose own cost includes them
    levels: dict[str, list[Site]] = {}  # the options of the site `levels`, each with the sites that it removes
    imgsz: int = 0  # the image size at which costs were measured
    smaller: tuple[int, ...] = ()  # the options of the site `imgsz`
    input_shapes: dict[int, tuple[int, int]] = {}  # the height and width at each image size; empty for squares
    activations: tuple[str, ...] = ()  # the options of the site `activation`
    reg_max: tuple[int, ...] = ()  # the options of the site `reg_max`
    # If set, pruning gives the head the widths that stock ultralytics would. Otherwise `heads` holds its costs.
    stock_head: HeadSpec | None = None

    @cached_property
    def options(self) -> dict[Site, list[str]]:
        """The option names of each site that has any."""
        options: dict[Site, list[str]] = {site: list(layer.options) for site, layer in self._iterate_layers()}
        options |= {LEVELS: list(self.levels), IMGSZ: list(map(str, self.smaller))}
        options |= {ACTIVATION: list(self.activations), REG_MAX: list(map(str, self.reg_max))}
        return {site: names for site, names in options.items() if names}

    @property
    def choices(self) -> list[Choice]:
        """Every option at every site."""
        return [(site, option) for site, options in self.options.items() for option in options]

    @property
    def atomic_choices(self) -> list[Choice]:
        """The choices that `split_choice` does not split further."""
        return list(dict.fromkeys(part for choice in self.choices for part in self.split_choice(choice)))

    def split_choice(self, choice: Choice) -> list[Choice]:
        """The parts of a compound choice if the space offers each of them alone, and otherwise the choice itself."""
        parts = split_choice(choice)
        return parts if all(option in self.options[site] for site, option in parts) else [choice]

    def restrict_to(self, choices: Collection[Choice]) -> "Space":
        """A copy that offers only these choices."""

        def restrict_layer(site: Site, layer: Layer) -> Layer:
            options = {option: cost for option, cost in layer.options.items() if (site, option) in choices}
            return layer.model_copy(update={"options": options})

        return Space(
            layers=[restrict_layer(site, layer) for site, layer in enumerate(self.layers)],
            heads={site: restrict_layer(site, layer) for site, layer in self.heads.items()},
            levels={option: removed for option, removed in self.levels.items() if (LEVELS, option) in choices},
            imgsz=self.imgsz,
            smaller=tuple(size for size in self.smaller if (IMGSZ, str(size)) in choices),
            activations=tuple(name for name in self.activations if (ACTIVATION, name) in choices),
            reg_max=tuple(bin_count for bin_count in self.reg_max if (REG_MAX, str(bin_count)) in choices),
            stock_head=self.stock_head,
            input_shapes=self.input_shapes,
        )

    def prefer_pruning(self) -> "Space":
        """A copy without blocks at the sites that can be pruned. A block saves less there, and needs block fitting."""
        prunable_sites = {site for site, _ in filter(is_pruning, self.choices)}
        return self.restrict_to(
            {choice for choice in self.choices if is_pruning(choice) or choice[0] not in prunable_sites}
        )

    def get_removed_sites(self, plan: Plan) -> list[Site]:
        """The sites that the plan's choice of `levels` removes."""
        return self.levels.get(dict(plan.choices).get(LEVELS, ""), [])

    def normalize_plan(self, plan: Plan) -> Plan:
        """Drop the plan's choices at the sites that it removes."""
        removed_sites = self.get_removed_sites(plan)
        return Plan(tuple(choice for choice in plan if choice[0] not in removed_sites))

    def validate_plan(self, plan: Plan) -> None:
        """Raise `InputError` unless every choice of the plan is in this space, at a site that the plan keeps."""
        for site, option in plan:
            if option not in self.options.get(site, ()):
                introduction = f"Site {site} takes" if site in self.options else "Its sites are"
                alternatives = ", ".join(map(str, self.options.get(site, self.options)))
                raise InputError(f"This model has no choice {site}={option}. {introduction}: {alternatives}.")
            if site in self.get_removed_sites(plan):
                raise InputError(f"The plan has {site}={option}, but its choice of levels removes {site}.")

    def compute_layer_costs(self, plan: Plan) -> list[CostVector]:
        """The cost of each layer under a plan, which is not validated."""
        chosen_options = dict(plan.choices)
        removed_sites = self.get_removed_sites(plan)
        output_channels: dict[Site, int] = {}
        costs: dict[Site, CostVector] = {}
        for site, layer in self._iterate_layers():
            if site in removed_sites:
                output_channels[site] = 0
                costs[site] = (0, 0, 0, 0)
                continue
            layer_cost = layer.options[chosen_options[site]] if site in chosen_options else layer.size
            input_channels = sum(output_channels[source] for source in layer.sources)
            output_channels[site] = layer_cost.width or input_channels
            costs[site] = layer_cost.compute_cost(input_channels - layer.inputs)
        # The head's cost includes its baseline levels. Exchange each for its cost under the plan.
        head_index = len(self.layers) - 1
        for site, level in self.heads.items():
            negated_baseline = _scale_cost(level.size.compute_cost(0), -1, -1)
            costs[head_index] = _sum_costs([costs[head_index], costs.pop(site), negated_baseline])
        if self.stock_head and plan.pruning:
            costs[head_index] = self._compute_stock_head_cost(self.stock_head, plan, output_channels)
        return [_scale_cost(cost, 1, self._compute_area_ratio(plan)) for cost in costs.values()]

    def compute_cost(self, plan: Plan) -> CostVector:
        """The cost of the whole model under a plan, which is not validated."""
        return _sum_costs(self.compute_layer_costs(plan))

    def compute_latency_features(self, plan: Plan) -> tuple[float, ...]:
        """The `CostVector` of a plan, followed by the work that `activation` and `reg_max` save, if they are sites."""
        features: tuple[float, ...] = self.compute_cost(plan)
        if self.activations:  # a runtime fuses ReLU into its convolution, and runs any other activation apart
            features += (0 if ACTIVATION in plan.sites else features[2],)
        if self.stock_head and self.reg_max:
            reg_max = int(plan.pruning.get(REG_MAX, self.stock_head.reg_max))
            bin_count = self.stock_head.count_box_bins(self._list_kept_levels(plan), reg_max)
            features += (bin_count * self._compute_area_ratio(plan),)
        return features

    def size(self, plan: Plan) -> Size:
        """The parameters and GFLOPs of the model under a plan. Raises `InputError` for a plan outside the space."""
        self.validate_plan(plan)
        return _convert_to_size(self.compute_cost(plan))

    def inspect_plan(self, plan: Plan) -> Inspection:
        """What `ghostgraft inspect` shows. Raises `InputError` for a plan outside the space."""
        size = self.size(plan)
        chosen_options = dict(plan.choices) | dict.fromkeys(self.get_removed_sites(plan), "removed")
        layers = [
            InspectedLayer(
                **vars(_convert_to_size(cost)),
                index=index,
                kind=layer.kind,
                options=list(layer.options),
                option=chosen_options.get(index),
            )
            for index, (layer, cost) in enumerate(zip(self.layers, self.compute_layer_costs(plan), strict=True))
        ]
        named_sites = {site: options for site, options in self.options.items() if isinstance(site, str)}
        return Inspection(
            **vars(size), plan=str(plan), baseline_params=self.size(Plan()).params, layers=layers, sites=named_sites
        )

    def _compute_stock_head_cost(self, head: HeadSpec, plan: Plan, output_channels: dict[Site, int]) -> CostVector:
        levels = self._list_kept_levels(plan)
        reg_max = int(plan.pruning.get(REG_MAX, head.reg_max))
        costs = [
            head.compute_level_cost(level, output_channels[level], output_channels[levels[0]], reg_max)
            for level in levels
        ]
        return _sum_costs([*costs, head.compute_decoding_cost(levels, reg_max)])

    def _list_kept_levels(self, plan: Plan) -> list[str]:
        removed_sites = self.get_removed_sites(plan)
        return [level for level in self.heads if level not in removed_sites]

    def _compute_area_ratio(self, plan: Plan) -> float:
        if IMGSZ not in plan.sites:
            return 1
        sizes = (plan.get_imgsz(self.imgsz), self.imgsz)
        area, baseline_area = (math.prod(self.input_shapes.get(size, (size, size))) for size in sizes)
        return area / baseline_area

    def _iterate_layers(self) -> Iterator[tuple[Site, Layer]]:
        """The layers, and then the head's levels."""
        yield from enumerate(self.layers)
        yield from self.heads.items()


def _sum_costs(costs: list[CostVector]) -> CostVector:
    params, gflops, activations, convs = map(sum, zip(*costs, strict=True))
    return params, gflops, activations, convs


def _scale_cost(cost: CostVector, count_factor: float, area_factor: float) -> CostVector:
    params, gflops, activations, convs = cost
    return params * count_factor, gflops * area_factor, activations * area_factor, convs * count_factor


def _convert_to_size(cost: CostVector) -> Size:
    return Size(params=round(cost[0]), gflops=cost[1])
