"""Converts stored manifests, requests and table rows of older formats as they are read.

A field that was added with a neutral default needs nothing here. Requests and tables carry no format version, so most
conversions are triggered by a missing or an obsolete key, and all of them leave current data unchanged.
"""

from typing import Any

from ghostgraft.orchestrator.config.loading import find_non_default_search_settings
from ghostgraft.orchestrator.config.schema import COMPARISON_SETTINGS, SEARCH_SETTINGS

FORMAT_VERSION = 4

Fields = dict[str, Any]

_OLD_DEFAULT_STRATEGY = ("strategy", "ladder")  # of format 3, whose requests name every setting

# The texts that formats 1 to 3 stored where format 4 has a field.
_DIVIDED_TRAINING_SPLIT_NOTE = "With no validation or test split, the training images were divided"
_LOSS_CAUSE_BY_ERROR_PREFIX = {"Its node died": "node_died", "Its worker died": "worker_died", "Timed out": "timeout"}
_TRIAL_EVALUATION_KINDS = ("check", "speed", "test")


def migrate_manifest(fields: Fields) -> Fields:
    """Convert `fields`, a parsed run.json, to the current format. `format_version` keeps the stored value.

    Raises:
        ValueError: The format is newer than this release.
    """
    version = fields["format_version"]
    if version > FORMAT_VERSION:
        raise ValueError(f"its format, {version}, needs a newer ghostgraft")
    config = _migrate_config(fields["config"])
    migrated = fields | {"config": config}
    if version < 4:
        migrated["data"] = _migrate_dataset_record(fields["data"])
        if "contenders" in fields:
            migrated["contenders"] = list(map(_keep_head_widths, fields["contenders"]))
    if config["task"] == "search":
        if version < 4:
            config["min_baseline_map50"] = 0  # these searches did not stop at a weak baseline
            config["precision"] = "fp32"  # that of their stored timings; the absence of input_shapes means a square
            migrated = _keep_head_widths(migrated)
        if "selection_policy" not in fields:
            migrated["selection_policy"] = _derive_selection_policy(config)
    return migrated


def migrate_request(fields: Fields) -> Fields:
    """Convert `fields`, a parsed .request.json, to the current format."""
    config = _migrate_config(fields["config"])
    if config["task"] == "compare":  # it may not have started, so its log has yet to name these
        settings = {name: value for name, value in fields["config"].items() if (name, value) != _OLD_DEFAULT_STRATEGY}
        config.setdefault("ignored_settings", find_non_default_search_settings(settings))
    return fields | {"config": config}


def migrate_trial_row(row: Fields) -> Fields:
    """Return a row of trials/ with the current columns."""
    return _add_loss_cause(row)


def migrate_auxiliary_job_row(row: Fields) -> Fields:
    """Return a row of stages/ with the current columns."""
    return _add_trial_name(_add_loss_cause(row))


def _migrate_config(config: Fields) -> Fields:
    """Format 1 has no `task`. Formats 2 and 3 store the settings of both tasks."""
    migrated = {"task": "search"} | config
    obsolete_names = SEARCH_SETTINGS if migrated["task"] == "compare" else COMPARISON_SETTINGS
    return {name: value for name, value in migrated.items() if name not in obsolete_names}


def _migrate_dataset_record(data: Fields) -> Fields:
    was_divided = any(note.startswith(_DIVIDED_TRAINING_SPLIT_NOTE) for note in data["notes"])
    return data | {"has_held_out_split": not was_divided}


def _keep_head_widths(owner: Fields) -> Fields:
    """The stored weights of pruned plans have head branches whose widths are the teacher's or a plan's own."""
    return owner | {"blueprint": owner["blueprint"] | {"keeps_head_widths": True}}


def _derive_selection_policy(config: Fields) -> str:
    """Apply the rule that these runs were started under, which differs from the rule for new runs."""
    if config["objective"] != "latency" and config["strategy"] != "ladder":
        return "scalarized"
    return "greedy_front" if config["strategy"] == "greedy" else "multi_objective"


def _add_loss_cause(row: Fields) -> Fields:
    if "loss_cause" in row:
        return row
    error = row.get("error") or ""
    causes = (cause for prefix, cause in _LOSS_CAUSE_BY_ERROR_PREFIX.items() if error.startswith(prefix))
    return row | {"loss_cause": next(causes, None)}


def _add_trial_name(row: Fields) -> Fields:
    """A job that evaluates a trial was named KIND-TRIAL. A comparison's jobs were named alike, but have no trial."""
    if "trial_name" in row or row.get("contender"):
        return row
    prefix, _, trial_name = row.get("name", "").partition("-")
    if prefix in _TRIAL_EVALUATION_KINDS and prefix == row.get("kind"):
        return row | {"trial_name": trial_name}
    return row
