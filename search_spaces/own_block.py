"""User-defined options (`--block`). They are stored and sent as source code, so no other machine needs the file."""

import copyreg
import hashlib
import sys
from copy import deepcopy
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from ghostgraft.errors import InputError
from ghostgraft.paths import expand_user
from ghostgraft.search_spaces.options import OPTIONS, Option
from ghostgraft.search_spaces.plan import OPTION_NAME
from ghostgraft.search_spaces.space_spec import is_pruning_name


def read_block_file(path: str | Path) -> str:
    """Return the source code of a block file, after executing it to verify that it defines valid options."""
    try:
        code = expand_user(path).read_text(encoding="utf-8-sig")
        load_options(code)
    except Exception as error:
        cause = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        raise InputError(f"Cannot use the block file {path}: {cause}") from error
    return code


@cache
def load_options(code: str | None) -> dict[str, Option]:
    """The built-in options, and those in the `OPTIONS` of a block file's source `code`, which is executed."""
    if code is None:
        return OPTIONS
    user_options = getattr(_execute_code(code), "OPTIONS", None)
    if not (
        isinstance(user_options, dict)
        and user_options
        and all(isinstance(option, Option) for option in user_options.values())
    ):
        raise InputError('it must set OPTIONS to a dict of Option objects, such as {"mine": Mine()}.')
    for name in user_options:
        if name in OPTIONS or is_pruning_name(name) or not OPTION_NAME.fullmatch(name):
            raise InputError(f"{name!r} cannot name an option. It must be new, and of a-z, digits and underscores.")
    return OPTIONS | {name: _UserOption(option) for name, option in user_options.items()}


def revive(code: str, name: str) -> nn.Module:
    """Create an uninitialized instance of a user-defined module class, for unpickling.

    Exported models call this function, so its path and name must not change.

    Args:
        code: The source code of the block file.
        name: The name of the class in it.
    """
    module_class = getattr(_execute_code(code), name)
    return module_class.__new__(module_class)


@cache
def _execute_code(code: str) -> ModuleType:
    module = ModuleType(f"ghostgraft_block_{hashlib.sha256(code.encode()).hexdigest()[:12]}")
    sys.modules[module.__name__] = module  # dataclasses look their module up
    exec(compile(code, "<block>", "exec"), vars(module))
    for name, value in vars(module).items():
        if isinstance(value, type) and issubclass(value, nn.Module) and value.__module__ == module.__name__:
            # Pickling by import path would need the file on sys.path, and ultralytics would pip-install that name.
            copyreg.pickle(value, partial(_reduce_module, code, name))
    return module


def _reduce_module(code: str, name: str, module: nn.Module) -> tuple[Any, ...]:
    return revive, (code, name), module.__getstate__()


class _UserOption(Option):
    """Wraps a user-defined option, and sets `is_own` on the blocks that it builds."""

    def __init__(self, option: Option) -> None:
        self._option = option
        self.exact = option.exact

    def fits(self, layer: Any) -> bool:
        return self._option.fits(layer)

    def build(self, layer: Any) -> nn.Module:
        block: Any = self._option.build(deepcopy(layer))  # the option may modify the layer, or reuse parts of it
        block.is_own = True
        return block

    def inherit(self, block: Any, layer: Any, outputs: Tensor) -> None:
        self._option.inherit(block, layer, outputs)
