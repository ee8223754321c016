"""How a model was trained: its augmentation, loss gains and class selection. Plain data, stored with each run."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from ghostgraft.errors import InputError

Fraction = Annotated[float, Field(ge=0, le=1)]
Degrees = Annotated[float, Field(ge=0, le=360)]
Gain = Annotated[float, Field(ge=0, le=1000)]
Zoom = Annotated[float, Field(gt=0, le=100)]


class TrainingRecipe(BaseModel, frozen=True):
    """The fields have the names and meanings of ultralytics' training arguments. A gain of None is the default."""

    fliplr: Fraction = 0.5
    flipud: Fraction = 0.0
    scale: Fraction | tuple[Zoom, Zoom] = 0.5
    translate: Fraction = 0.1
    degrees: Degrees = 0.0
    hsv_h: Fraction = 0.0
    hsv_s: Fraction = 0.7
    hsv_v: Fraction = 0.4
    mosaic: Fraction = 1.0

    box: Gain | None = None
    cls: Gain | None = None
    dfl: Gain | None = None
    obj: Gain | None = None

    single_cls: bool = False
    classes: tuple[int, ...] | None = None  # the class indices that it was trained on; None for all
    # Classes that the model detects and the data does not label. The label loss ignores their scores.
    unlabelled_classes: tuple[int, ...] = ()

    @property
    def zoom_range(self) -> tuple[float, float]:
        if isinstance(self.scale, tuple):
            return min(self.scale), max(self.scale)
        return 1 - self.scale, 1 + self.scale

    def to_train_args(self) -> dict[str, Any]:
        """Return the arguments for an exported checkpoint, from which `read_recipe` gives this recipe again."""
        return self.model_dump(mode="json", exclude_none=True, exclude={"unlabelled_classes"})


DEFAULT_RECIPE = TrainingRecipe()


def read_recipe(train_args: Mapping[str, Any], overrides: Mapping[str, Any]) -> TrainingRecipe:
    """Build the recipe of a checkpoint.

    Args:
        train_args: The checkpoint's training arguments. Unknown keys and None values are skipped.
        overrides: The user's settings, which take precedence unless they are None.
    """
    fields = {key: value for layer in (train_args, overrides) for key, value in layer.items() if value is not None}
    if isinstance(fields.get("classes"), int):
        fields["classes"] = [fields["classes"]]
    try:
        return TrainingRecipe.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        key = str(problem["loc"][0])
        remedy = f" Override it with --{key.replace('_', '-')}." if key in overrides else ""
        raise InputError(f"The checkpoint's {key}={fields[key]!r} is not valid: {problem['msg']}.{remedy}") from None
