"""The registry of built-in options. A new one needs a module in this package and an entry in `OPTIONS`."""

from ghostgraft.search_spaces.options.base import Option
from ghostgraft.search_spaces.options.dcn import Dcn
from ghostgraft.search_spaces.options.ghost import Ghost
from ghostgraft.search_spaces.options.ghostv2 import GhostV2

OPTIONS: dict[str, Option] = {"ghost": Ghost(), "ghostv2": GhostV2(), "dcn": Dcn()}
