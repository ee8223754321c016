"""Structured pruning of channels, bottlenecks, kernels and detection levels, and a cheaper activation or box head.

Each pruning option is a change to the model's YAML, so the result has only stock layers and ultralytics can rebuild it.
"""

from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import compress, product
from typing import Any

from torch import Tensor, nn

from ghostgraft.search_spaces.model.builder import DetectionModel, get_scale_multiples, rebuild_model
from ghostgraft.search_spaces.model.graph import get_input_channels, get_sources
from ghostgraft.search_spaces.model.head import BranchWidths, get_branch_widths
from ghostgraft.search_spaces.model.validation import get_rows, has_anchor_head
from ghostgraft.search_spaces.plan import ACTIVATION, LEVELS, REG_MAX, Choice, Site
from ghostgraft.search_spaces.transforms.levels import find_level_options, get_level_name

# ONNX Runtime lays channels out in blocks of 16 under AVX-512, and tensor cores take 16 at a time.
CHANNEL_MULTIPLE = 16
UNPRUNED = ""  # the option name under which a layer's or a level's baseline shape is listed

ACTIVATIONS = {"relu": "nn.ReLU()"}  # the options of the site `activation`, as the YAML spells them

_WIDTH_PERCENTS = (75, 50, 25, 12)
_REG_MAX_OPTIONS = (8, 4, 1)
_STEM_KERNEL = 3
_SINGLE_WIDTH_KINDS = ("Conv", "GhostConv", "SPPF")
# The default arguments of each kind of stage, from the one after its width up to its expansion ratio.
_STAGE_DEFAULT_ARGS: dict[str, list[Any]] = {
    "C3": [True, 1, 0.5],
    "C3Ghost": [True, 1, 0.5],
    "C2f": [False, 1, 0.5],
    "C3k2": [False, 0.5],
    "C2PSA": [0.5],
    "A2C2f": [True, 1, False, 2.0, 0.5],
}
_PASS_THROUGH_KINDS = ("Concat", "nn.Upsample", "nn.Identity")


@dataclass(frozen=True)
class LayerShape:
    width: int | None  # its output channels; None if they must equal its input channels
    hidden_width: int = 0  # the channels of a stage's units
    depth: int = 0  # the number of a stage's units
    kernel: int = 0  # the side of the stem's kernel, if it is reduced


class Pruner:
    """Finds the pruning options of one model, and applies them.

    Args:
        model: The baseline model.
        outputs: The output of each layer before the head, for a square image.
        imgsz: That image's side.

    Attributes:
        output_channels: The output channel count of each layer before the head.
        level_sources: For each level of the head by name, the index of the layer that feeds it.
        level_options: For each option of the site `levels`, the sites that it removes.
        layer_shapes: For each prunable layer, its shape under each option.
        branch_widths: For each level of an anchor-free head, its widths under each option. It is empty if a pruned
            head takes the widths that stock ultralytics gives it, as in every new run.
        activations: The options of the site `activation`.
        reg_max_options: The options of the site `reg_max`.
    """

    def __init__(self, model: DetectionModel, outputs: Sequence[Any], imgsz: int) -> None:
        self._model = model
        self._layers = list(model.model)
        self._sources = [get_sources(layer) for layer in self._layers]
        self._kinds = [row[2] for row in get_rows(model.yaml)]
        # YOLOv9's CBLinear returns a tuple, which no convolution reads.
        self.output_channels = [output.shape[1] if isinstance(output, Tensor) else 0 for output in outputs]
        strides = [imgsz // output.shape[-1] if isinstance(output, Tensor) else 0 for output in outputs]
        self.level_sources = {get_level_name(strides[source]): source for source in self._sources[-1]}
        if len(self.level_sources) < len(self._sources[-1]):  # two levels of one stride would have the same name
            self.level_sources = {}
        concats = [site for site, kind in enumerate(self._kinds) if kind == "Concat" and self._can_narrow(site)]
        self.level_options = find_level_options(self._sources, strides, concats, len(model.yaml["backbone"]))
        prunable_sites = filter(self._is_prunable, range(len(self._layers) - 1))
        self.layer_shapes = {site: self._find_shapes(site) for site in prunable_sites}
        head = self._layers[-1]
        is_anchor_free = not has_anchor_head(model.yaml)
        has_relu = any(isinstance(module, nn.ReLU) for module in self._layers[0].modules())
        self.activations = [] if has_relu else list(ACTIVATIONS)
        can_resize_head = is_anchor_free and self.level_sources
        self.reg_max_options = [str(size) for size in _REG_MAX_OPTIONS if can_resize_head and size < head.reg_max]
        baseline_widths = get_branch_widths(head) if is_anchor_free and model.keeps_head_widths else []
        self.branch_widths = {
            name: _find_branch_options(widths)
            for name, widths in zip(self.level_sources, baseline_widths, strict=False)
        }

    @property
    def choices(self) -> list[Choice]:
        """Every pruning option at every site."""
        site_options: list[tuple[Site, Iterable[str]]] = [
            *self.layer_shapes.items(),
            (LEVELS, self.level_options),
            (ACTIVATION, self.activations),
            (REG_MAX, self.reg_max_options),
            *self.branch_widths.items(),
        ]
        return [(site, option) for site, options in site_options for option in options if option != UNPRUNED]

    def get_removed_sites(self, pruning: Mapping[Site, str]) -> list[Site]:
        """The sites that a plan's `pruning` removes by its choice of `levels`."""
        return self.level_options.get(pruning.get(LEVELS, UNPRUNED), [])

    def build_model(self, pruning: Mapping[Site, str]) -> DetectionModel:
        """The model under a plan's `pruning`, with random weights, or a copy of the baseline if that is empty."""
        if not pruning:
            return deepcopy(self._model)
        return rebuild_model(self._model, self.build_yaml(pruning))

    def build_yaml(self, pruning: Mapping[Site, str]) -> dict[str, Any]:
        """The YAML under a plan's `pruning`. A removed layer becomes an identity, so that no index changes."""
        yaml = deepcopy(self._model.yaml)
        rows = get_rows(yaml)
        removed_sites = self.get_removed_sites(pruning)
        output_channels = {-1: get_input_channels(self._model)}
        for site, row in enumerate(rows):
            if site in removed_sites:
                row[:] = [-1, 1, "nn.Identity", []]
                continue
            input_mask = self._get_input_mask(site, removed_sites)
            if not all(input_mask):
                row[0] = list(compress(row[0], input_mask))
            input_channels = sum(output_channels[source] for source in compress(self._sources[site], input_mask))
            option = pruning.get(site, UNPRUNED)
            if site in self.layer_shapes:
                row[1:] = self.build_row(site, option, input_channels)[1:]
            output_channels[site] = self.get_output_width(site, option) or input_channels
        level_mask = self._get_input_mask(len(rows) - 1, removed_sites)
        if has_anchor_head(yaml):
            yaml["anchors"] = list(compress(yaml["anchors"], level_mask))
        elif self.branch_widths:
            widths = [list(options[pruning.get(name, UNPRUNED)]) for name, options in self.branch_widths.items()]
            yaml["head_widths"] = list(compress(widths, level_mask))
        elif self.level_sources:
            yaml.pop("head_widths", None)
        if ACTIVATION in pruning:
            yaml["activation"] = ACTIVATIONS[pruning[ACTIVATION]]
        if REG_MAX in pruning:
            yaml["reg_max"] = int(pruning[REG_MAX])
        return yaml

    def get_output_width(self, site: int, option: str) -> int | None:
        """The output channels of the layer at `site` under any `option`, or None if they equal its input channels."""
        if site in self.layer_shapes:
            shapes = self.layer_shapes[site]
            return shapes.get(option, shapes[UNPRUNED]).width
        if self._kinds[site] in (*_PASS_THROUGH_KINDS, "Detect"):
            return None
        return self.output_channels[site]

    def build_row(self, site: int, option: str, input_channels: int) -> list[Any]:
        """A pruned layer's YAML row, with the unscaled numbers from which ultralytics' scaling produces its shape.

        Args:
            site: The index of a prunable layer.
            option: A pruning option of that layer, or `UNPRUNED`.
            input_channels: The layer's input channel count in the pruned model.
        """
        source, repeats, module, (width, *args) = deepcopy(get_rows(self._model.yaml)[site])
        baseline = self.layer_shapes[site][UNPRUNED]
        shape = self.layer_shapes[site][option]
        depth_multiple, width_multiple = get_scale_multiples(self._model.yaml)
        output_channels = shape.width or input_channels
        is_resized = output_channels != self.output_channels[site]
        if is_resized:
            width = int(output_channels / width_multiple)
        if shape.depth != baseline.depth:
            repeats = shape.depth if shape.depth < 2 else max(round(shape.depth / depth_multiple), 2)
        if shape.kernel:
            args = [shape.kernel, args[1], None, *args[3:]]
        default_args = _STAGE_DEFAULT_ARGS.get(self._kinds[site])
        if default_args and (is_resized or shape.hidden_width != baseline.hidden_width):
            args += default_args[len(args) :]
            args[len(default_args) - 1] = (shape.hidden_width + 0.5) / output_channels  # ultralytics rounds down
        return [source, repeats, module, [width, *args]]

    def _get_input_mask(self, site: int, removed_sites: list[Site]) -> list[bool]:
        """For each input of a layer, whether it is kept. The head loses a level even if that level's source is kept."""
        if site == len(self._layers) - 1 and self.level_sources:
            return [name not in removed_sites for name in self.level_sources]
        return [source not in removed_sites for source in self._sources[site]]

    def _is_prunable(self, site: int) -> bool:
        layer = self._layers[site]
        kind = self._kinds[site]
        if kind not in (*_SINGLE_WIDTH_KINDS, *_STAGE_DEFAULT_ARGS):
            return False
        if type(layer).__name__ != kind:  # a repeated layer is a Sequential
            return False
        # A2C2f's residual has per-channel weights, and from scale l up ultralytics appends to its arguments.
        if kind == "A2C2f" and (layer.gamma is not None or self._model.yaml.get("scale") in ("l", "x")):
            return False
        grouped_convs = [conv for conv in layer.modules() if isinstance(conv, nn.Conv2d) and conv.groups > 1]
        if kind == "Conv":
            return not grouped_convs
        return all(conv.groups == conv.in_channels == conv.out_channels for conv in grouped_convs)

    def _has_input_width(self, site: int) -> bool:
        """Whether a layer's output must have as many channels as its input."""
        return self._kinds[site] in (*_PASS_THROUGH_KINDS, "C2PSA") or getattr(self._layers[site], "add", False)

    def _can_narrow(self, site: int) -> bool:
        """Whether every consumer of a layer's output can accept fewer channels."""
        if site in self._sources[-1] and not self.level_sources:
            return False
        for consumer, sources in enumerate(self._sources[:-1]):
            if site not in sources:
                continue
            if not (self._is_prunable(consumer) or self._kinds[consumer] in _PASS_THROUGH_KINDS):
                return False
            if self._has_input_width(consumer) and not self._can_narrow(consumer):
                return False
        return True

    def _find_shapes(self, site: int) -> dict[str, LayerShape]:
        """A layer's shape under each option: every distinct width, combined with every depth and kernel."""
        layer = self._layers[site]
        baseline = LayerShape(None if self._has_input_width(site) else self.output_channels[site])
        if self._kinds[site] in _STAGE_DEFAULT_ARGS:
            hidden_width = getattr(layer, "c", layer.cv1.conv.out_channels)
            baseline = replace(baseline, hidden_width=hidden_width, depth=len(layer.m))
        has_attention = self._kinds[site] == "A2C2f" or any(hasattr(module, "num_heads") for module in layer.modules())
        narrowed_shapes = {}
        for percent in _WIDTH_PERCENTS:
            shape = baseline
            if baseline.width and self._can_narrow(site):
                shape = replace(shape, width=_scale_width(baseline.width, percent))
            if not has_attention:  # attention groups its channels into heads
                shape = replace(shape, hidden_width=_scale_width(baseline.hidden_width, percent))
            narrowed_shapes[f"w{percent}"] = shape
        depths = {UNPRUNED: baseline.depth}
        for depth in (baseline.depth // 2, 0):
            if depth < baseline.depth:
                depths[f"d{depth}"] = depth
        kernels = {UNPRUNED: 0}
        if site == 0 and self._kinds[site] == "Conv" and _can_reduce_kernel(layer.conv):
            kernels[f"k{_STEM_KERNEL}"] = _STEM_KERNEL
        return {
            _join_names(width_name, depth_name, kernel_name): replace(shape, depth=depth, kernel=kernel)
            for width_name, shape in _deduplicate_options(baseline, narrowed_shapes).items()
            for depth_name, depth in depths.items()
            for kernel_name, kernel in kernels.items()
        }


def _can_reduce_kernel(conv: nn.Conv2d) -> bool:
    """Whether `conv` has a larger kernel than `_STEM_KERNEL`, and halves its input as one with that kernel would."""
    kernel = conv.kernel_size[0]
    halves_input = conv.stride == (2, 2) and conv.dilation == (1, 1) and conv.padding == ((kernel - 1) // 2,) * 2
    return halves_input and kernel > _STEM_KERNEL


def _find_branch_options(baseline: BranchWidths) -> dict[str, BranchWidths]:
    box_widths = _find_width_options("box", baseline[0])
    class_widths = _find_width_options("cls", baseline[1])
    return {
        _join_names(box_name, class_name): (box_widths[box_name], class_widths[class_name])
        for box_name, class_name in product(box_widths, class_widths)
    }


def _find_width_options(prefix: str, width: int) -> dict[str, int]:
    options = {f"{prefix}{percent}": _scale_width(width, percent) for percent in _WIDTH_PERCENTS}
    return _deduplicate_options(width, options)


def _scale_width(width: int, percent: int) -> int:
    """Rounds to a positive multiple of `CHANNEL_MULTIPLE`, but never above `width`."""
    return min(max(round(width * percent / 100 / CHANNEL_MULTIPLE), 1) * CHANNEL_MULTIPLE, width)


def _deduplicate_options[T](baseline: T, options: dict[str, T]) -> dict[str, T]:
    """Add `UNPRUNED`, and keep one name for each distinct value: `UNPRUNED`, else that of 50%, else the first."""
    names_by_value = {value: name for name, value in reversed(options.items())}
    names_by_value |= {value: name for name, value in options.items() if name.endswith("50")}
    names_by_value[baseline] = UNPRUNED
    return {UNPRUNED: baseline} | {name: value for name, value in options.items() if names_by_value[value] == name}


def _join_names(*names: str) -> str:
    return "_".join(filter(None, names))
