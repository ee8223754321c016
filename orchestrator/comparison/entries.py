"""Building the entries of a comparison from its models and plans."""

from collections.abc import Sequence

from ghostgraft.errors import InputError
from ghostgraft.orchestrator.config.schema import ROW_LABELS, ComparisonConfig
from ghostgraft.orchestrator.storage.records import ComparisonEntry
from ghostgraft.search_spaces.model.loader import LoadedModel
from ghostgraft.search_spaces.plan import Plan
from ghostgraft.search_spaces.space import Space
from ghostgraft.search_spaces.transforms.editor import ModelEditor
from ghostgraft.search_spaces.transforms.space_builder import build_space
from ghostgraft.workers.jobs import CompressionMethod, InputShape
from ghostgraft.workers.weights import serialize_weights


def build_entries(
    config: ComparisonConfig,
    baseline: LoadedModel,
    space: Space,
    other_models: Sequence[LoadedModel],
    input_shape: InputShape,
) -> tuple[tuple[ComparisonEntry, ...], dict[str, bytes]]:
    """Build one entry for the baseline, one for each of its plans, and one for each other model, in that order.

    Args:
        config: Names the plans and the models.
        baseline: The loaded `config.model`.
        space: The baseline's space.
        other_models: The loaded `config.against`.
        input_shape: The input for which FLOPs are counted.

    Returns:
        The entries, and the initial weights of those that have any, by their paths within the run.
    """
    variants = [(config.model, baseline, space, Plan.parse(text)) for text in ["", *(config.plan or [])]]
    for name, model in zip(config.against or [], other_models, strict=True):
        variants.append((name, model, build_space(model.model, space.imgsz, input_shape=input_shape), Plan()))
    entries = []
    files = {}
    for label, (name, model, model_space, plan) in zip(ROW_LABELS, variants, strict=False):
        entry = ComparisonEntry(
            label=label,
            model=name,
            plan=str(plan),
            model_spec=model.spec.model_dump(),
            size=model_space.size(plan),
            initial_weights=f"given-{label}.safetensors" if model.has_weights else None,
        )
        entries.append(entry)
        if entry.initial_weights:
            files[f"weights/{entry.initial_weights}"] = _serialize_initial_weights(name, model, plan)
    return tuple(entries), files


def _serialize_initial_weights(name: str, model: LoadedModel, plan: Plan) -> bytes:
    if not CompressionMethod.from_plan(plan).can_reuse_weights:
        raise InputError(f"The plan {plan} prunes the model, so it cannot start from {name}. Name its architecture.")
    return serialize_weights(ModelEditor(model.model).apply_plan(plan, copy_exact=True).state_dict())
