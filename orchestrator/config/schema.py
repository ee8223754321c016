"""The settings of a search and of a comparison. Flags, YAML keys and Python keywords all come from these models."""

import re
import string
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator, model_validator
from pydantic.fields import FieldInfo

from ghostgraft.orchestrator.config.image_size import MIN_IMGSZ, ImageSize
from ghostgraft.orchestrator.config.presets import PresetName
from ghostgraft.paths import make_absolute
from ghostgraft.search_spaces.plan import Plan
from ghostgraft.search_spaces.space_spec import SpaceSetting, SpaceSpec
from ghostgraft.workers.jobs import DEFAULT_CONFIDENCE, RUNTIME_PRECISIONS, Precision, Preprocess, RuntimeName
from ghostgraft.workers.recipe import DEFAULT_RECIPE, Degrees, Fraction, Gain

DEFAULT_IMGSZ = 640
DEFAULT_EPOCHS = 100
DEFAULT_BATCH = 16
DEFAULT_TRIALS = 64
DEFAULT_SEEDS = 3
DEFAULT_MAX_DROP = 1.0
KNAPSACK_STRATEGIES = ("progressive", "ladder")  # they search for a Pareto front under any objective
ROW_LABELS = string.ascii_lowercase  # of a comparison's entries

RECIPE_SETTINGS = (
    *("fliplr", "flipud", "scale", "translate", "degrees", "hsv_h", "hsv_s", "hsv_v", "mosaic"),
    *("box", "cls", "dfl", "obj"),
)
# These name files, hosts or code, so no server takes them.
LOCAL_SETTINGS = ("data", "model", "against", "block", "out", "address", "benchmark_command")
DERIVED_FIELDS = frozenset({"uses_paper_method", "ignored_settings"})  # computed from the settings, and then stored

_RESOURCE_SETTINGS = ("address", "workers", "cpus_per_trial", "gpus_per_trial", "teacher_cpus", "trial_timeout")
_CASE_INSENSITIVE_SETTINGS = (
    *("preset", "task", "preprocess", "keep"),
    *("strategy", "protocol", "objective", "runtime", "precision", "deliver"),
)
_SCORE_SETTINGS = ("accuracy_weight", "size_weight", "deliver")
_LATENCY_SETTINGS = ("max_latency", "runtime", "target")


def _declare_recipe_setting(name: str, description: str) -> Any:
    default = getattr(DEFAULT_RECIPE, name)
    fallback = "the head's default" if default is None else f"{default:g}"
    return Field(None, description=f"{description} Default: as the .pt was trained, or {fallback}.")


class RunConfig(BaseModel):
    """The settings that a search and a comparison share: inputs, training and resources."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    data: Path = Field(
        description="A data set in YOLO, COCO, VOC, LabelMe, CVAT, Label Studio, Darknet or NDJSON format: "
        "its directory, its zip, or the file that describes it."
    )
    model: str = Field(description="An architecture such as yolov5n, a model YAML, or a .pt file.")
    out: Path = Field(description="A new directory for the run.")
    preset: PresetName | None = Field(None, description="A paper's method. Other settings take precedence over it.")
    task: Literal["search", "compare"] = Field("search", description="Search for a plan, or compare given ones.")
    preprocess: Preprocess | None = Field(
        None, description="ring: grey, crop to the ring, invert. Default: as the .pt was trained, or none."
    )
    imgsz: ImageSize | None = Field(
        None,
        description="The input's long side, at the data's aspect ratio, or its HEIGHT,WIDTH. "
        f"Default: as the .pt was trained, or {DEFAULT_IMGSZ}.",
    )
    epochs: int | None = Field(
        None, ge=1, description=f"Epochs of one training. Default: as the .pt was trained, or {DEFAULT_EPOCHS}."
    )
    batch: int | None = Field(
        None, ge=1, description=f"Images in one training step. Default: {DEFAULT_BATCH}, or fewer if memory is short."
    )
    seed: int = Field(0, ge=0, lt=2**31, description="Seeds the weights, the augmentation and Optuna.")
    keep: Literal["last", "best"] = Field("last", description="A training's last epoch, or its best on validation.")
    fine_tune: bool = Field(
        False, description="Train the .pt on the data's classes first, even if it has the same ones."
    )

    fliplr: Fraction | None = _declare_recipe_setting("fliplr", "Probability of a left-right flip.")
    flipud: Fraction | None = _declare_recipe_setting("flipud", "Probability of an up-down flip.")
    scale: Fraction | None = _declare_recipe_setting("scale", "Largest zoom in or out, as a fraction.")
    translate: Fraction | None = _declare_recipe_setting("translate", "Largest shift, as a fraction of the image.")
    degrees: Degrees | None = _declare_recipe_setting("degrees", "Largest rotation.")
    hsv_h: Fraction | None = _declare_recipe_setting("hsv_h", "Largest hue shift, as a fraction of the colour circle.")
    hsv_s: Fraction | None = _declare_recipe_setting("hsv_s", "Largest change in saturation, as a fraction.")
    hsv_v: Fraction | None = _declare_recipe_setting("hsv_v", "Largest change in brightness, as a fraction.")
    mosaic: Fraction | None = _declare_recipe_setting("mosaic", "Probability of a mosaic, in the steps that allow one.")
    box: Gain | None = _declare_recipe_setting("box", "Gain of the box loss.")
    cls: Gain | None = _declare_recipe_setting("cls", "Gain of the class loss.")
    dfl: Gain | None = _declare_recipe_setting("dfl", "Gain of the distribution focal loss.")
    obj: Gain | None = _declare_recipe_setting("obj", "Gain of classic YOLOv5's objectness loss.")

    block: Path | None = Field(None, description="A Python file with options of your own. It is run as code.")

    address: str | None = Field(
        None, description="A Ray cluster's host:port, or 'auto'. Default: 'local', a new Ray instance."
    )
    workers: int | None = Field(None, ge=1, description="Maximum number of concurrent trials. Default: as many as fit.")
    cpus_per_trial: int = Field(1, ge=1, description="CPUs, and so threads, for each trial.")
    gpus_per_trial: float | None = Field(
        None, ge=0, description="0, 1 or a share such as 0.25. Default: by the memory that a trial needs."
    )
    trial_timeout: float = Field(
        600, ge=1, description="Seconds without a finished batch, after which a trial has hung."
    )

    @field_validator("*", mode="before")
    @classmethod
    def _normalize_value(cls, value: Any, info: ValidationInfo) -> Any:
        name = str(info.field_name)
        if isinstance(value, bool) and cls.model_fields[name].annotation is not bool:
            raise ValueError("Input should not be true or false")
        if not isinstance(value, str | Path):
            return value
        text = str(value)
        if not text.strip():
            raise ValueError("Input should not be empty")
        if re.search(r"[\0\ud800-\udfff]", text):
            raise ValueError("Input should be UTF-8 text, with no null character")
        return text.lower() if name in _CASE_INSENSITIVE_SETTINGS else text

    @field_validator("data", "out", "block")
    @classmethod
    def _make_path_absolute(cls, path: Path | None) -> Path | None:
        return make_absolute(path) if path else None  # `resume` may run in another working directory

    @field_validator("gpus_per_trial")
    @classmethod
    def _check_gpu_share(cls, share: float | None) -> float | None:
        if share and not 0.01 <= share <= 1:
            raise ValueError("A trial runs on one GPU or on a share of it, from 0.01 to 1")
        return share


class SearchConfig(RunConfig):
    """A search for a cheaper plan of one model."""

    task: Literal["search"] = "search"

    space: SpaceSetting = Field(
        "full",
        description="What may change: full (every option), ghost (the paper's), or a YAML file of sites and options.",
    )
    strategy: Literal["progressive", "ladder", "greedy", "optuna"] = Field(
        "progressive", description="How plans are chosen. For a space of blocks alone, the default is greedy."
    )
    protocol: Literal["inherit", "scratch"] = Field(
        "inherit", description="Start candidates from the teacher's weights, or train each from scratch."
    )
    objective: Literal["latency", "params", "flops"] = Field(
        "latency", description="The cost to minimize. For greedy or a space of blocks alone, the default is params."
    )
    runtime: RuntimeName = Field(
        "onnx",
        description="Where the model will run: ONNX Runtime or OpenVINO on the CPU, torch on CUDA, "
        "or the program of --benchmark-command.",
    )
    precision: Literal["auto", "fp32", "fp16", "int8"] = Field(
        "auto", description="The delivered file's precision. auto tries each one that the runtime has."
    )
    threads: int | None = Field(
        None, ge=1, le=1024, description="Inference threads when latency is measured. Default: --cpus-per-trial."
    )
    benchmark_command: str | None = Field(
        None,
        description="For --runtime command: a command that times the ONNX file {model} and prints milliseconds. "
        "It is run as code.",
    )
    confidence: float = Field(
        DEFAULT_CONFIDENCE, gt=0, lt=1, description="The confidence threshold at which the model will be used."
    )
    target: str | None = Field(
        None,
        pattern=r"^[\w.:-]{1,63}$",
        description="The label (a Ray resource) of the machine that measures latency. Default: a worker.",
    )
    accuracy_weight: float = Field(0.94, ge=0, description="Weight of mean(mAP50, mAP50-95) in the score.")
    size_weight: float = Field(0.06, ge=0, description="Weight of cost / baseline cost, which the score subtracts.")
    max_drop: float = Field(
        DEFAULT_MAX_DROP,
        ge=0,
        le=100,
        description="Points of mAP50-95 that the delivered model may lose. A point is 0.01 of mAP.",
    )
    min_baseline_map50: float = Field(
        0.05, ge=0, le=1, description="The search stops if the baseline's validation mAP50 is lower than this."
    )
    max_latency: float | None = Field(None, gt=0, description="Milliseconds that the delivered model may take.")
    max_params: int | None = Field(None, ge=1, description="Parameters that the delivered model may have.")
    min_imgsz: int | None = Field(
        None, ge=MIN_IMGSZ, description="Lets the search reduce the input's long side, down to this value."
    )
    deliver: Literal["best", "last"] = Field(
        "best", description="Of the plans that qualify, the one with the best score, or that of the last round."
    )

    rounds: int | None = Field(None, ge=1, description="Stop after this many rounds.")
    trials: int | None = Field(
        None,
        ge=1,
        description=f"Stop after this many plans; greedy completes its round. Optuna's default: {DEFAULT_TRIALS}.",
    )
    early_stopping: bool = Field(
        True, description="Successive halving: train a round's plans in stages (rungs), and promote only the best."
    )
    effort: float = Field(1.0, gt=0, le=100, description="Scales the steps of block fitting and distillation.")
    teacher_cpus: int | None = Field(
        None, ge=1, description="CPUs for training the teacher. Default: those of the largest node, up to 8."
    )

    # A dump names every setting, so only this field still shows whether the user chose a part of the paper's method.
    uses_paper_method: bool = False

    @model_validator(mode="before")
    @classmethod
    def _apply_paper_defaults(cls, settings: Any) -> Any:
        """The paper's space, strategy and score belong together, so choosing one makes the others the defaults."""
        if not isinstance(settings, dict):  # such as a ComparisonConfig, when a `Config` is validated
            return settings
        strategy = str(settings.get("strategy")).lower()
        from_scratch = str(settings.get("protocol")).lower() == "scratch"
        implies_score = from_scratch or any(name in settings for name in _SCORE_SETTINGS)
        implies_greedy = strategy == "greedy" or (implies_score and strategy not in KNAPSACK_STRATEGIES)
        space = settings.get("space", "ghost" if implies_greedy else "full")
        if isinstance(space, dict):
            with suppress(ValidationError):  # the field's validation reports it
                space = SpaceSpec.model_validate(space)
        has_only_blocks = space == "ghost" or (isinstance(space, SpaceSpec) and not space.allows_pruning)
        if not implies_greedy and not has_only_blocks:
            return settings
        objective = "latency" if any(name in settings for name in _LATENCY_SETTINGS) else "params"
        return {"space": space, "strategy": "greedy", "objective": objective, "uses_paper_method": True} | settings

    @model_validator(mode="after")
    def _check_latency_settings(self) -> Self:
        if self.objective != "latency" and (self.max_latency or self.target):
            raise ValueError("The settings max_latency and target are for the objective latency")
        return self

    @model_validator(mode="after")
    def _check_runtime_settings(self) -> Self:
        supported = RUNTIME_PRECISIONS[self.runtime]
        if self.precision not in ("auto", *supported):
            raise ValueError(
                f"The runtime {self.runtime} does not support precision {self.precision}. "
                f"Choose auto or one of: {', '.join(supported)}"
            )
        if self.runtime == "command" and not self.benchmark_command:
            raise ValueError("The runtime command requires benchmark_command (--benchmark-command 'CMD {model}')")
        if self.benchmark_command and self.runtime != "command":
            raise ValueError(f"benchmark_command requires --runtime command, and runtime is {self.runtime}")
        if self.benchmark_command and "{model}" not in self.benchmark_command:
            raise ValueError("benchmark_command must contain {model}, which is replaced with the ONNX file's path")
        return self

    @property
    def precisions(self) -> tuple[Precision, ...]:
        """The precisions that the delivered file may have."""
        return RUNTIME_PRECISIONS[self.runtime] if self.precision == "auto" else (self.precision,)

    @property
    def thread_count(self) -> int:
        """The number of inference threads."""
        return self.threads or self.cpus_per_trial

    @model_validator(mode="after")
    def _check_protocol(self) -> Self:
        if self.strategy == "progressive" and self.protocol == "scratch":
            raise ValueError("strategy=progressive reuses trained weights, so it needs protocol=inherit")
        return self

    def is_within_max_params(self, params: int) -> bool:
        return not self.max_params or params <= self.max_params


class ComparisonConfig(RunConfig):
    """A comparison of given models and plans, each trained under several seeds."""

    task: Literal["compare"] = "compare"

    plan: list[str] | None = Field(
        None, description="A plan, such as 7=ghost,9=w50, to compare with the unchanged model. Repeatable."
    )
    against: list[str] | None = Field(None, description="Another model to compare. Repeatable.")
    seeds: int | None = Field(
        None, ge=1, le=100, description=f"Trainings of each compared model, from --seed up. Default: {DEFAULT_SEEDS}."
    )

    # Search settings that the user gave, perhaps in a YAML file that serves both tasks. The run's log names them.
    ignored_settings: tuple[str, ...] = ()

    @field_validator("plan", "against", mode="before")
    @classmethod
    def _wrap_in_list(cls, value: Any) -> Any:
        items = [value] if isinstance(value, str | Path) else value
        if not isinstance(items, list):
            return items
        return [str(item) if isinstance(item, Path) else item for item in items]

    @field_validator("plan")
    @classmethod
    def _normalize_plans(cls, texts: list[str] | None) -> list[str] | None:
        """Spell each plan canonically, and drop duplicates and the empty plan, which is the baseline."""
        if texts is None:
            return None
        plans = map(Plan.parse, texts)
        return list(dict.fromkeys(str(plan) for plan in plans if plan))

    @model_validator(mode="after")
    def _check_entry_count(self) -> Self:
        if 1 + len(self.plan or []) + len(self.against or []) > len(ROW_LABELS):
            raise ValueError(f"A comparison takes {len(ROW_LABELS)} models and plans at most")
        return self

    @property
    def seed_range(self) -> range:
        return range(self.seed, self.seed + (self.seeds or DEFAULT_SEEDS))


Config = SearchConfig | ComparisonConfig


def _list_task_settings(config_type: type[RunConfig]) -> tuple[str, ...]:
    excluded = RunConfig.model_fields.keys() | DERIVED_FIELDS
    return tuple(name for name in config_type.model_fields if name not in excluded)


def _collect_setting_fields() -> dict[str, FieldInfo]:
    """Return the fields of both tasks in the order of `--help`, which lists the resources last."""
    fields = ComparisonConfig.model_fields | SearchConfig.model_fields | RunConfig.model_fields
    names = [name for name in fields if name not in (*DERIVED_FIELDS, *_RESOURCE_SETTINGS)]
    return {name: fields[name] for name in (*names, *_RESOURCE_SETTINGS)}


SEARCH_SETTINGS = _list_task_settings(SearchConfig)
COMPARISON_SETTINGS = _list_task_settings(ComparisonConfig)
SETTING_FIELDS = _collect_setting_fields()
