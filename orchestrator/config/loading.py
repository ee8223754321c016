"""Builds a validated config from keywords, a YAML file and a preset, and applies the settings of a resume."""

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ghostgraft.errors import InputError
from ghostgraft.orchestrator.config.presets import apply_preset
from ghostgraft.orchestrator.config.schema import (
    COMPARISON_SETTINGS,
    DERIVED_FIELDS,
    SEARCH_SETTINGS,
    SETTING_FIELDS,
    ComparisonConfig,
    Config,
    SearchConfig,
)
from ghostgraft.orchestrator.config.yaml_file import read_settings
from ghostgraft.search_spaces.space_spec import read_space

_SEARCH_BUDGET_SETTINGS = ("rounds", "trials")
RESUME_SETTINGS = (
    *_SEARCH_BUDGET_SETTINGS,
    *("seeds", "data", "address", "workers", "gpus_per_trial", "trial_timeout", "min_baseline_map50", "max_latency"),
)


def load_config(settings: Mapping[str, Any], file: Path | None = None, *, local: bool = False) -> Config:
    """Merge and validate the settings of a new run.

    Args:
        settings: Flags or keywords. They override `file`, which overrides the preset. None counts as not given.
        file: A YAML file of settings.
        local: Whether the user of this machine gave the settings. Only then may `space` name a file, whose content
            replaces the name.

    Raises:
        InputError: A setting is unknown, missing or invalid.
    """
    merged = _drop_unset(read_settings(file)) if file else {}
    merged |= _drop_unset(settings)
    if local and (derived_names := sorted(merged.keys() & DERIVED_FIELDS)):
        raise InputError(f"Unknown setting {derived_names[0]!r}.")
    if local and "space" in merged:
        merged["space"] = read_space(merged["space"])
    merged = apply_preset(_split_model_list(merged))
    task = merged.get("task", "search")
    try:
        match str(task).lower():
            case "search":
                return _validate_search(merged)
            case "compare":
                return _validate_comparison(merged)
    except ValidationError as error:
        raise InputError(" ".join(map(_format_validation_error, error.errors()))) from None
    raise InputError(f"task is {task!r}: Input should be 'search' or 'compare'.")


def apply_resume_settings(config: Config, settings: Mapping[str, Any], *, has_candidates: bool = True) -> Config:
    """Return the config under which a run resumes.

    Args:
        config: The run's stored config.
        settings: Changes to it. None counts as not given.
        has_candidates: Whether a trial besides the baseline is recorded. Its plan may depend on `max_latency`.

    Raises:
        InputError: A change would invalidate recorded results: it is not in `RESUME_SETTINGS`, or lowers a budget.
    """
    changes = {name: value for name, value in settings.items() if value is not None}
    changes_search_budget = any(name in changes for name in _SEARCH_BUDGET_SETTINGS)
    # Both limits are cleared, or the one that is not given would still end the search.
    cleared_limits = dict.fromkeys(_SEARCH_BUDGET_SETTINGS) if changes_search_budget else {}
    new_config = load_config(config.model_dump() | cleared_limits | changes)
    fixed_names = sorted(changes.keys() - RESUME_SETTINGS)
    if fixed_names:
        raise InputError(f"A run keeps its {fixed_names[0]}. Resuming can change only: {', '.join(RESUME_SETTINGS)}.")
    if isinstance(config, ComparisonConfig) and changes_search_budget:
        raise InputError("A comparison has neither rounds nor trials. Its budget is --seeds.")
    if "max_latency" in changes and isinstance(config, ComparisonConfig):
        raise InputError("max_latency is for a search, and this run is a comparison.")
    if has_candidates and getattr(new_config, "max_latency", None) != getattr(config, "max_latency", None):
        raise InputError("A run keeps its max_latency once it has tried a plan. Use `ghostgraft select --max-latency`.")
    new_budget = _get_budget(new_config)
    for name, old_limit in _get_budget(config).items():
        new_limit = new_budget[name]
        if old_limit and new_limit and new_limit < old_limit:
            raise InputError(f"This run's budget is {old_limit} {name}, and resuming can only raise it.")
    return new_config


def find_non_default_search_settings(settings: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the names of the search-only `settings` whose validated values differ from the defaults."""
    return tuple(
        name for name in SEARCH_SETTINGS if name in settings and settings[name] != SETTING_FIELDS[name].default
    )


def _drop_unset(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Unknown names stay even without a value, so that validation reports them."""
    return {name: value for name, value in settings.items() if value is not None or name not in SETTING_FIELDS}


def _split_model_list(settings: dict[str, Any]) -> dict[str, Any]:
    """If `model` is a list, keep its first item and move the others to `against`."""
    models = settings.get("model")
    if not isinstance(models, list | tuple) or not models:
        return settings
    baseline, *others = models
    if not others:
        return settings | {"model": baseline}
    if settings.get("against"):
        raise InputError("Name the further models either under model or under against.")
    return settings | {"model": baseline, "against": others}


def _validate_search(settings: dict[str, Any]) -> SearchConfig:
    config = SearchConfig(**{name: value for name, value in settings.items() if name not in COMPARISON_SETTINGS})
    for name in COMPARISON_SETTINGS:
        if settings.get(name) not in (None, "", [], ()):
            raise InputError(f"The setting {name} is for `ghostgraft compare`, and this is a search.")
    return config


def _validate_comparison(settings: dict[str, Any]) -> ComparisonConfig:
    """Search settings must be valid too, but only their names are kept."""
    search_settings = {name: value for name, value in settings.items() if name in SEARCH_SETTINGS}
    config = ComparisonConfig(**{name: value for name, value in settings.items() if name not in search_settings})
    if not search_settings:
        return config
    search_config = SearchConfig(data=config.data, model=config.model, out=config.out, **search_settings)
    ignored_settings = find_non_default_search_settings(search_config.model_dump(include=set(search_settings)))
    return config.model_copy(update={"ignored_settings": ignored_settings})


def _get_budget(config: Config) -> dict[str, int | None]:
    if isinstance(config, ComparisonConfig):
        return {"seeds": len(config.seed_range)}
    return {"rounds": config.rounds, "trials": config.trials}


def _format_validation_error(error: Mapping[str, Any]) -> str:
    cause = error["msg"].removeprefix("Value error, ").rstrip(".")
    if not error["loc"]:
        return f"{cause}."
    name = str(error["loc"][0])
    if error["type"] == "missing":
        return f"The setting {name} (--{name}) is required."
    if error["type"] == "extra_forbidden" and len(error["loc"]) == 1:
        similar_names = difflib.get_close_matches(name.lower(), SETTING_FIELDS, n=1)
        suggestion = f" Did you mean {similar_names[0]!r}?" if similar_names else ""
        return f"Unknown setting {name!r}.{suggestion}"
    return f"{name} is {error['input']!r}: {cause}."
