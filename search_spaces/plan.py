"""A plan is one candidate architecture: it assigns options to sites of the baseline model."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ghostgraft.errors import InputError

Site = int | str  # a layer's index, or the name of a site that is not a single layer
Choice = tuple[Site, str]  # a site and an option's name

LEVELS = "levels"
IMGSZ = "imgsz"
ACTIVATION = "activation"
REG_MAX = "reg_max"
MODEL_SITES = (LEVELS, IMGSZ, ACTIVATION, REG_MAX)  # their options change the whole model
NAMED_SITE = re.compile("|".join([*MODEL_SITES, "p[0-7]"]))  # each level of the head is a site too: p3, p4, p5
OPTION_NAME = re.compile(r"[a-z][a-z0-9_]*")
# Options that prune a layer or a level of the head. All others at a layer replace it with a block.
PRUNING_OPTION_NAME = re.compile(r"(w|d|k|box|cls)[0-9]+(_(d|k|cls)[0-9]+)?")
_CHOICE = re.compile(rf"\s*([0-9]{{1,6}}|{NAMED_SITE.pattern})\s*=\s*({OPTION_NAME.pattern}|[1-9][0-9]{{0,4}})\s*")


def is_pruning(choice: Choice) -> bool:
    """Whether a choice shrinks a layer or changes the whole model, as opposed to replacing a layer with a block."""
    site, option = choice
    return isinstance(site, str) or bool(PRUNING_OPTION_NAME.fullmatch(option))


def split_choice(choice: Choice) -> list[Choice]:
    """Split a compound choice such as `6=w50_d1` into `6=w50` and `6=d1`. Any other choice is its own single part."""
    site, option = choice
    if PRUNING_OPTION_NAME.fullmatch(option):
        return [(site, part) for part in option.split("_")]
    return [choice]


@dataclass(frozen=True)
class Plan:
    """Sites mapped to options. Its text is canonical, as in `7=ghost,23=ghost`. The empty plan is the baseline."""

    choices: tuple[Choice, ...] = ()

    @classmethod
    def from_choices(cls, choices: Mapping[Site, str] | Mapping[int, str]) -> "Plan":
        """Create a plan from `choices`, options by site, in canonical order: layers by index, then sites by name."""
        return cls(tuple(sorted(choices.items(), key=lambda choice: (isinstance(choice[0], str), choice[0]))))

    @classmethod
    def parse(cls, text: str) -> "Plan":
        """Parse `text`, which has comma-separated `site=option` pairs in any order and case."""
        choices: dict[Site, str] = {}
        for pair in filter(str.strip, text.split(",")):
            match = _CHOICE.fullmatch(pair.lower())
            if not match or match[2].isdecimal() != (match[1] in (IMGSZ, REG_MAX)):
                raise InputError(f"Cannot read {pair.strip()!r} in the plan. Write it like 7=ghost,23=w50.")
            site = int(match[1]) if match[1].isdecimal() else match[1]
            option = match[2]
            if choices.setdefault(site, option) != option:
                raise InputError(f"The plan gives site {site} two options: {choices[site]} and {option}.")
        return cls.from_choices(choices)

    @property
    def sites(self) -> tuple[Site, ...]:
        return tuple(site for site, _ in self.choices)

    @property
    def blocks(self) -> dict[int, str]:
        """The options that replace a layer, by site."""
        return {int(site): option for site, option in self.choices if not is_pruning((site, option))}

    @property
    def pruning(self) -> dict[Site, str]:
        """The pruning options, by site."""
        return dict(filter(is_pruning, self.choices))

    @property
    def digest(self) -> str:
        """A short hash of the plan's text. It is part of stored job names, so it must never change."""
        return hashlib.sha256(str(self).encode()).hexdigest()[:10]

    def get_imgsz(self, default: int) -> int:
        """The image size that the plan chooses, or `default` if it chooses none."""
        return int(self.pruning.get(IMGSZ, default))

    def with_choice(self, site: Site, option: str) -> "Plan":
        """A copy with `option` at `site`, replacing any option that the site had."""
        return Plan.from_choices({**dict(self.choices), site: option})

    def format_summary(self) -> str:
        """The plan grouped by option, for display: `ghost at 7, 23`."""
        sites_by_option: dict[str, list[str]] = {}
        for site, option in self.choices:
            sites_by_option.setdefault(option, []).append(str(site))
        phrases = []
        for option, sites in sites_by_option.items():
            site_list = ", ".join(sites)
            phrases.append(f"{site_list} {option}" if site_list in MODEL_SITES else f"{option} at {site_list}")
        return "; ".join(phrases) or "unchanged"

    def __iter__(self) -> Iterator[Choice]:
        return iter(self.choices)

    def __len__(self) -> int:
        return len(self.choices)

    def __str__(self) -> str:
        return ",".join(f"{site}={option}" for site, option in self.choices)
