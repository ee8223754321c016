"""The `space` setting: which options a search may try at which sites. It is plain data, which a server accepts."""

import difflib
import os
import re
import string
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Discriminator, Field, Tag, ValidationError, field_validator

from ghostgraft.errors import InputError
from ghostgraft.paths import expand_user
from ghostgraft.search_spaces.plan import (
    ACTIVATION,
    LEVELS,
    NAMED_SITE,
    OPTION_NAME,
    PRUNING_OPTION_NAME,
    REG_MAX,
    Choice,
    is_pruning,
    split_choice,
)
from ghostgraft.yaml_io import read_yaml

NAMED_SPACES = ("ghost", "full")

_MAX_ENTRIES = 1000
_LAYER_RANGE = re.compile(r"([0-9]{1,6})(?:\s*[-\u2013]\s*([0-9]{1,6}))?")
_PRUNING_KINDS_BY_PREFIX = {"w": "width", "d": "depth", "k": "kernel"}
_PRUNING_KINDS = (*_PRUNING_KINDS_BY_PREFIX.values(), LEVELS, ACTIVATION, REG_MAX)
_MODEL_OPTION_NAME = re.compile(r"p[0-7](_p[0-7])*(_via_p[0-7])?|relu|[1-9][0-9]?")


def _normalize_selector(text: str) -> str:
    """The canonical spelling of a site selector: 7, 2-8, backbone, neck, head, or a site's name."""
    if text in ("backbone", "neck", "head") or NAMED_SITE.fullmatch(text):
        return text
    match = _LAYER_RANGE.fullmatch(text)
    if not match or int(match[1]) > int(match[2] or match[1]):
        raise ValueError(
            f"{text!r} is not a layer such as 7, a range such as 2-8, backbone, neck, head or a named site"
        )
    return "-".join(str(int(bound)) for bound in match.groups() if bound)


def _validate_option_name(text: str) -> str:
    if not (OPTION_NAME.fullmatch(text) or is_pruning_name(text)):
        raise ValueError(f"{text!r} is not the name of an option, such as ghost")
    return text


def _split_entries(value: Any) -> list[str]:
    """Accepts a list, a single value, or comma-separated values."""
    if value is None:
        return []
    items = value if isinstance(value, list | tuple) else [value]
    if len(items) > _MAX_ENTRIES or not all(isinstance(item, str | int) for item in items):
        raise ValueError(f"it takes a flat list of at most {_MAX_ENTRIES} values")
    return [entry.strip().lower() for item in items for entry in str(item).split(",") if entry.strip()]


SiteSelector = Annotated[str, AfterValidator(_normalize_selector)]
OptionName = Annotated[str, AfterValidator(_validate_option_name)]


class SpaceSpec(BaseModel, frozen=True, extra="forbid"):
    """The content of a space file. An omitted key restricts nothing, and a site with no options takes `options`."""

    options: tuple[OptionName, ...] = Field((), max_length=_MAX_ENTRIES)
    sites: dict[SiteSelector, tuple[OptionName, ...]] = Field({}, max_length=_MAX_ENTRIES)
    exclude: tuple[SiteSelector, ...] = Field((), max_length=_MAX_ENTRIES)

    @field_validator("options", "exclude", mode="before")
    @classmethod
    def _parse_list(cls, value: Any) -> list[str]:
        return _split_entries(value)

    @field_validator("sites", mode="before")
    @classmethod
    def _parse_sites(cls, value: Any) -> dict[str, list[str]]:
        entries = value.items() if isinstance(value, dict) else [(value, None)]
        sites: dict[str, list[str]] = {}
        for selectors, options in entries:
            for selector in map(_normalize_selector, _split_entries(selectors)):
                if selector in sites:
                    raise ValueError(f"{selector} is listed twice")
                sites[selector] = _split_entries(options)
        return sites

    @property
    def allows_pruning(self) -> bool:
        name_lists = [site_options or self.options for site_options in self.sites.values()] or [self.options]
        return any(not names or any(map(is_pruning_name, names)) for names in name_lists)

    @property
    def has_block_options(self) -> bool:
        """Whether it explicitly names an option that replaces a layer."""
        return not all(map(is_pruning_name, self._option_names))

    @property
    def _option_names(self) -> list[str]:
        return [name for names in (self.options, *self.sites.values()) for name in names]

    def select_choices(
        self, available: Collection[Choice], block_names: Collection[str], sections: Mapping[str, range]
    ) -> list[Choice]:
        """Filter a model's choices by this spec, keeping their order.

        Args:
            available: Every choice that the model offers.
            block_names: The names of the built-in and user-defined options that replace a layer.
            sections: The layer indices of the `backbone` and of the `neck`.

        Raises:
            InputError: The spec names an unknown option, a site that the model lacks, or an option that does not fit.
        """
        for name in self._option_names:
            if name not in block_names and not is_pruning_name(name):
                known_names = ", ".join([*block_names, *_PRUNING_KINDS])
                raise InputError(f"The space names the unknown option {name!r}. The options are: {known_names}.")
        selected = set() if self.sites else {choice for choice in available if _is_allowed(choice, self.options)}
        for selector in self.sites:
            selected.update(self._filter_by_options(selector, _filter_by_site(selector, available, sections)))
        for selector in self.exclude:
            selected.difference_update(_filter_by_site(selector, available, sections))
        if LEVELS in self.exclude:
            # This keeps the range of box sizes. Fewer bins would limit it too, but direct regression does not.
            selected = {(site, option) for site, option in selected if site != REG_MAX or option == "1"}
        return [choice for choice in available if choice in selected]

    def _filter_by_options(self, selector: str, candidates: list[Choice]) -> list[Choice]:
        """Each option that is listed for `selector` must fit there. Of the shared `options`, one is enough."""
        names = self.sites[selector] or self.options
        unusable = [name for name in names if not any(_is_allowed(choice, [name]) for choice in candidates)]
        if unusable and (self.sites[selector] or len(unusable) == len(names)):
            usable = dict.fromkeys(_get_kind(part) for choice in candidates for part in split_choice(choice))
            raise InputError(f"The space puts {unusable[0]} at {selector}, which takes only: {', '.join(usable)}.")
        return [choice for choice in candidates if _is_allowed(choice, names)]


def is_pruning_name(name: str) -> bool:
    """Whether a name in a space file is a pruning option, such as `w50`, or a kind of them, such as `width`."""
    return name in _PRUNING_KINDS or bool(PRUNING_OPTION_NAME.fullmatch(name) or _MODEL_OPTION_NAME.fullmatch(name))


def _filter_by_site(selector: str, available: Collection[Choice], sections: Mapping[str, range]) -> list[Choice]:
    if selector == "head" or NAMED_SITE.fullmatch(selector):
        sites = (LEVELS, REG_MAX) if selector == "head" else (selector,)
        matches = [choice for choice in available if choice[0] in sites]
    else:
        bounds = selector.split("-")
        indices = sections[selector] if selector in sections else range(int(bounds[0]), int(bounds[-1]) + 1)
        matches = [choice for choice in available if choice[0] in indices]
    if not matches:
        site_list = ", ".join(map(str, dict(available)))
        raise InputError(f"The space names {selector}, where this model has no site. Its sites are: {site_list}.")
    return matches


def _get_kind(atomic_choice: Choice) -> str:
    """The kind of a pruning option, such as `width`. A block is its own kind."""
    site, option = atomic_choice
    if is_pruning(atomic_choice):
        return _PRUNING_KINDS_BY_PREFIX.get(option.rstrip(string.digits), str(site))
    return option


def _is_allowed(choice: Choice, names: Collection[str]) -> bool:
    if not names or choice[1] in names:
        return True
    return all(part[1] in names or _get_kind(part) in names for part in split_choice(choice))


# A name or a spec, never a path, so that validating a config reads no file.
SpaceSetting = Annotated[
    Annotated[Literal["ghost", "full"], Tag("name")] | Annotated[SpaceSpec, Tag("spec")],
    Discriminator(lambda value: "spec" if isinstance(value, dict | SpaceSpec) else "name"),
]


def read_space(value: Any) -> Any:
    """Replace the path of a space file with its `SpaceSpec`. Any other `value` of the setting is returned as it is.

    A server must not call this, because it would read a path that a client chose.
    """
    if not isinstance(value, str | Path) or value in NAMED_SPACES:
        return value
    path = expand_user(value)
    if not os.path.isfile(path):  # noqa: PTH113  (Path.is_file raises on over-long names)
        raise InputError(f"The space {str(value)!r} is not {' or '.join(NAMED_SPACES)}, and there is no such file.")
    document = read_yaml(path).value
    if not document or not isinstance(document, dict):
        raise InputError(f"{path} should hold `options`, `sites` or `exclude`, such as `sites: [7, 8, 23]`.")
    try:
        spec = SpaceSpec.model_validate(document)
    except ValidationError as error:
        raise InputError(f"{path}: {_format_validation_error(error.errors()[0])}") from None
    for key in ("options", "sites"):
        if key in document and not getattr(spec, key):
            raise InputError(f"{path}: {key} is empty. List some, or leave the key out to allow them all.")
    return spec


def _format_validation_error(error: Mapping[str, Any]) -> str:
    key = str(error["loc"][0])
    if error["type"] != "extra_forbidden":
        return f"in {key}, {error['msg'].removeprefix('Value error, ')}."
    close_matches = difflib.get_close_matches(key.lower(), SpaceSpec.model_fields, n=1)
    if close_matches:
        return f"unknown key {key!r}. Did you mean {close_matches[0]!r}?"
    return f"unknown key {key!r}. A space has only: {', '.join(SpaceSpec.model_fields)}."
