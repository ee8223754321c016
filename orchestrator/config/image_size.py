"""The setting `imgsz`: the images' long side, or the input's height and width."""

import math
import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from ghostgraft.errors import InputError

MIN_IMGSZ = 32
MAX_IMGSZ = 4096

_SIDE_ADAPTER = TypeAdapter[int](Annotated[int, Field(ge=MIN_IMGSZ, le=MAX_IMGSZ)])
_CROSS_NOTATION = re.compile(r"\s*(\d+)\s*[x\N{MULTIPLICATION SIGN}*]\s*(\d+)\s*", re.IGNORECASE)


def _parse_sides(value: Any) -> int | tuple[int, int]:
    if isinstance(value, str):
        value = _split_sides(value)
    items = value if isinstance(value, list | tuple) else [value]
    if len(items) not in (1, 2):
        raise ValueError("Input should be the long side, such as 640, or the height and the width, such as 480,640")
    try:
        sides = [_SIDE_ADAPTER.validate_python(item) for item in items]
    except ValidationError as error:
        raise ValueError(error.errors()[0]["msg"]) from None
    return sides[0] if len(sides) == 1 else (sides[0], sides[1])


def _split_sides(text: str) -> list[str]:
    if match := _CROSS_NOTATION.fullmatch(text):
        first, second = match.groups()
        if first != second:
            raise ValueError(
                "AxB is ambiguous, since cameras state the width first and tensors the height. Give HEIGHT,WIDTH: "
                f"{first},{second} for a height of {first}, or {second},{first} for a height of {second}"
            )
        return [first, second]
    return text.strip().strip("[]()").replace(",", " ").split()


ImageSize = Annotated[int | tuple[int, int], BeforeValidator(_parse_sides)]


def parse_image_size(value: Any) -> int | tuple[int, int]:
    """Parse an `imgsz` that is not part of a config. Raise InputError if it is invalid."""
    try:
        return _parse_sides(value)
    except ValueError as error:
        raise InputError(f"imgsz is {value!r}: {error}.") from None


def check_input_shape(input_shape: tuple[int, int], stride: int) -> None:
    """Raise InputError unless both sides of `input_shape` are multiples of `stride`, and at least twice as long."""
    height, width = input_shape
    valid_height, valid_width = (max(math.ceil(side / stride), 2) * stride for side in input_shape)
    if (valid_height, valid_width) != input_shape:
        raise InputError(
            f"imgsz is {height},{width}, but this model needs multiples of {stride}, from {2 * stride} up, "
            f"such as {valid_height},{valid_width}. Images are letterboxed, so they need not have that exact shape."
        )


def get_long_side(imgsz: int | tuple[int, int]) -> int:
    return imgsz if isinstance(imgsz, int) else max(imgsz)
