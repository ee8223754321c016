"""The test images that a finished run keeps for the Detections view."""

from contextlib import suppress

from pydantic import BaseModel, TypeAdapter

from ghostgraft.dashboard.pages.assets import encode_data_url
from ghostgraft.errors import InputError
from ghostgraft.orchestrator.storage.run import Run
from ghostgraft.orchestrator.storage.run_directory import read_optional_text


class SampleImage(BaseModel):
    """A test image. Each box is its corners in pixels, its confidence and its class index."""

    image: str | None = None  # a data URL; None if the file is missing or unreadable
    width: int
    height: int
    labels: list[list[float]]
    baseline: list[list[float]]
    best: list[list[float]]


def read_sample_images(run: Run) -> list[SampleImage]:
    """An unfinished run has none: images left from before a resume would show another model's detections."""
    if not run.result:
        return []
    directory = run.path / "samples"
    try:
        samples = TypeAdapter(list[SampleImage]).validate_json(read_optional_text(directory / "boxes.json") or "[]")
    except (OSError, ValueError) as error:
        raise InputError("The run's samples/boxes.json is damaged.") from error
    for index, sample in enumerate(samples):
        sample.image = None  # never a URL from the file
        with suppress(OSError):
            sample.image = encode_data_url("image/jpeg", (directory / f"{index}.jpg").read_bytes())
    return samples
