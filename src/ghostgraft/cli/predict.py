"""The command that runs a run's model on images and videos."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from ghostgraft.cli.common import JsonOption, PlanOption, PointOption, RunDirectoryArgument, app, run_command
from ghostgraft.orchestrator.inference.predictions import PREDICTIONS_FILE, Predictions
from ghostgraft.text import escape_unprintable_lines


@app.command("predict")
def predict_images(
    run: RunDirectoryArgument,
    images: Annotated[Path, typer.Argument(help="An image, a video, or a directory of either.", metavar="IMAGES")],
    out: Annotated[Path, typer.Option(help="A new directory for predictions.json and the annotated copies.")],
    confidence: Annotated[
        float | None, typer.Option(help="The minimum confidence of a reported box. Default: the run's.")
    ] = None,
    plan: PlanOption = None,
    point: PointOption = None,
    row: Annotated[str | None, typer.Option(help="Use the model with this letter in a comparison's table.")] = None,
    json: JsonOption = False,
) -> None:
    """Detect objects with a run's best model and its preprocessing, and draw the boxes on the original images."""
    from ghostgraft.api.predict import predict

    run_command(
        lambda: predict(run, images, out, confidence=confidence, plan=plan, point=point, row=row),
        _format_predictions,
        json,
    )


def _format_predictions(predictions: Predictions) -> str:
    count_by_class = Counter(box.name for image in predictions.images for box in image.boxes)
    box_counts = ", ".join(f"{name} {count}" for name, count in count_by_class.most_common()) or "none"
    frame_count = sum(image.frame is not None for image in predictions.images)
    input_counts = {"Images": len(predictions.images) - frame_count, "Video frames": frame_count}
    model = f"the verified {predictions.precision} file in {predictions.runtime}" if predictions.precision else "torch"
    lines = [
        *predictions.notes,
        f"Ran {model} at confidence {predictions.confidence:g}.",
        "".join(f"{name}: {count}. " for name, count in input_counts.items() if count) + f"Boxes: {box_counts}.",
        f"Wrote {predictions.folder / PREDICTIONS_FILE} and the annotated copies.",
    ]
    return escape_unprintable_lines("\n".join(lines))
