"""Sentences about a search's verdict and deployment file, which the terminal and the pages both show."""

from pathlib import PurePosixPath

from pydantic import BaseModel

from ghostgraft.orchestrator.reporting.summary import Summary
from ghostgraft.orchestrator.storage.delivery import DEPLOYMENT_DIRECTORY, Deployment, Reference, Verdict, Veto
from ghostgraft.workers.jobs import RuntimeName

RUNTIME_LABELS: dict[RuntimeName, str] = {
    "onnx": "ONNX Runtime",
    "openvino": "OpenVINO",
    "cuda": "PyTorch on CUDA",
    "command": "the benchmark command",
}

_VERDICT_MEANINGS: dict[Verdict, str] = {
    "pass": "The test split shows that the delivered model is within the accuracy budget.",
    "inconclusive": "The delivered model is not shown to meet every budget, and the test split does not veto it.",
    "fail": "The chosen model is beyond a budget, and is delivered only because it was chosen.",
}


class DeliveryMessages(BaseModel, frozen=True):
    verdict: str  # what the verdict means
    file: str  # the deployment file, relative to the run's directory
    model: str  # which model it holds, and its speed-ups
    conditions: str  # under which every latency was measured
    vetoes: list[str]
    weak_classes: str | None


def build_delivery_messages(summary: Summary) -> DeliveryMessages | None:
    """Return None if `summary` has no verdict: it is unfinished, a comparison, or of format 1 to 3."""
    if not (summary.verdict and summary.deployment and summary.reference and summary.test):
        return None
    weak_class_names = ", ".join(summary.weak_classes)
    return DeliveryMessages(
        verdict=_VERDICT_MEANINGS[summary.verdict],
        file=str(PurePosixPath(DEPLOYMENT_DIRECTORY, summary.deployment.path.name)),
        model=_describe_delivered_model(summary, summary.reference),
        conditions=_describe_conditions(summary, summary.deployment),
        vetoes=[_describe_veto(summary, veto) for veto in summary.test.vetoes],
        weak_classes=(
            f"The baseline itself hardly finds these classes, so the verdict says little of them: {weak_class_names}."
            if weak_class_names
            else None
        ),
    )


def is_fine_tuning(summary: Summary) -> bool:
    """Whether `summary` is of `ghostgraft finetune`, whose baseline is the model that it started from."""
    return summary.selection_policy == "finetune"


def _describe_delivered_model(summary: Summary, reference: Reference) -> str:
    best = summary.best
    assert best
    if is_fine_tuning(summary):
        if best == summary.baseline:
            return f"It is the starting model in {best.precision}, unchanged: the fine-tuned one was not accepted."
        return f"It is the fine-tuned model in {best.precision}. The baseline is the model that it started from."
    speedup = f"{best.speedup:.2f}x as fast as the baseline, the teacher in fp32"
    if best.plan:
        number = next((point.number for point in summary.front if point.plan == best.plan), None)
        return (
            f"It is {f'point {number}' if number else 'the best plan'} in {best.precision}: {speedup}, and "
            f"{best.speedup_over_reference:.2f}x as fast as the reference, the teacher's fastest accepted export "
            f"({reference.precision})."
        )
    if best.precision != reference.precision:
        return f"It is the baseline, the teacher in fp32: the reference ({reference.precision}) was vetoed."
    if best.precision == "fp32":
        return "It is the reference, which is the baseline itself: the teacher in fp32. No plan replaces it."
    return f"It is the reference, the unchanged teacher in {best.precision}: {speedup}. No plan replaces it."


def _describe_conditions(summary: Summary, deployment: Deployment) -> str:
    height, width = deployment.input_shape
    shape = f"{height}x{width}"
    if summary.baseline and summary.baseline.input_shape != deployment.input_shape:
        shape += " (the baseline's is {}x{})".format(*summary.baseline.input_shape)
    if deployment.runtime == "command":
        return (
            f"Latency is what the benchmark command reports for an input of {shape} (host: {deployment.host}). "
            "Accuracy is that of the same file in ONNX Runtime."
        )
    threads = f", {deployment.threads} thread{'' if deployment.threads == 1 else 's'}" if deployment.threads else ""
    runtime = RUNTIME_LABELS[deployment.runtime]
    return f"Latency is for one image with NMS: {runtime}{threads}, input {shape}, on {deployment.host}."


def _describe_veto(summary: Summary, veto: Veto) -> str:
    number = next((point.number for point in summary.front if point.name == veto.name), None)
    unchanged_name = "the fine-tuned model" if is_fine_tuning(summary) else "the reference"
    name = f"point {number}" if number else veto.plan or unchanged_name
    return f"The test split vetoed {name} in {veto.precision}: {veto.reason}."
