"""Unpickling a checkpoint into inert stubs.

Even torch's restricted loader calls the classes that it allows with the file's arguments, which is enough to fetch
weights from the network or to exhaust the memory. Here nothing that a file names is imported or called.
"""

import io
import pickle
import re
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from ghostgraft.errors import InputError

_MAX_ARGS = 16
_MAX_KEY_LENGTH = 1000
_MAX_GLOBALS = 1000
_MAX_RANGE_LENGTH = 100_000
_NUMERIC_DTYPES = ("b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
_ALLOWED_GLOBALS = re.compile(
    r"(torch|torchvision|ultralytics|ghostgraft|numpy|pathlib|yolov5|models|utils)\.[\w.]{1,100}"
    r"|dill\._dill\._(load_type|get_attr|import_module|create_array|create_dtypemeta)|argparse\.Namespace"
    r"|collections\.OrderedDict|_codecs\.encode|(__builtin__|builtins)\.(set|getattr|xrange)"
)
# Those that `torch.save` writes.
_ALLOWED_OPCODES = """PROTO STOP MARK GLOBAL REDUCE NEWOBJ BUILD BINPERSID BINPUT LONG_BINPUT BINGET LONG_BINGET NONE
NEWTRUE NEWFALSE BININT BININT1 BININT2 LONG1 BINFLOAT BINUNICODE EMPTY_TUPLE TUPLE TUPLE1 TUPLE2 TUPLE3 EMPTY_LIST
APPEND APPENDS EMPTY_DICT SETITEM SETITEMS"""


class PickleStub(dict[Any, Any]):
    """Records the arguments, items and state of an object that a pickle would have created.

    Each global that the pickle names becomes a subclass of the same name.
    """

    args: tuple[Any, ...]
    state: Any = None
    origin = ""  # the module from which the pickle would have imported the global

    def __new__(cls, *args: Any) -> "PickleStub":
        if len(args) > _MAX_ARGS:
            raise pickle.UnpicklingError("too many arguments")
        stub = super().__new__(cls)
        stub.args = args
        return stub

    def __init__(self, *args: Any) -> None:
        pass

    def __call__(self, *args: Any) -> "PickleStub":
        """dill looks up built-in types by a call, as in `_load_type("set")([])`."""
        return PickleStub(*args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    @property
    def kind(self) -> str:
        """The name of the object's class. A user-defined module is pickled as a call of `own_block.revive`."""
        name = type(self).__name__
        return self.args[1] if name == "revive" else name

    @property
    def children(self) -> dict[str, Any]:
        """The submodules of a pickled `nn.Module`."""
        return self._get_members("_modules")

    @property
    def parameters(self) -> dict[str, Any]:
        return self._get_members("_parameters")

    @property
    def buffers(self) -> dict[str, Any]:
        return self._get_members("_buffers")

    def get_submodule(self, *path: str | int) -> "PickleStub":
        """A descendant of a pickled `nn.Module`, by its name or position at each depth."""
        module = self
        for key in path:
            module = module.children[key] if isinstance(key, str) else list(module.children.values())[key]
        return module

    def _get_members(self, attribute: str) -> dict[str, Any]:
        return {name: value for name, value in self.state[attribute].items() if value is not None}


def load_stubs(content: bytes) -> Any:
    """Unpickle `content`, a checkpoint's data.pkl, with a `PickleStub` for every object that is not plain data."""
    return _StubUnpickler(content).load()


def decode_numbers(value: Any) -> Any:
    """Return `value` with pickled NumPy numbers, NumPy arrays and ranges as Python numbers and lists."""
    if isinstance(value, list | tuple):
        return [_decode_stub(item) for item in value]
    return _decode_stub(value)


def _decode_stub(value: Any) -> Any:
    if not isinstance(value, PickleStub):
        return value
    if value.kind == "xrange":
        return list(range(*value.args)[:_MAX_RANGE_LENGTH])
    if value.kind not in ("scalar", "_reconstruct"):
        return value
    dtype, content = value.args if value.kind == "scalar" else value.state[2::2]
    if dtype.args[0] not in _NUMERIC_DTYPES:
        return value
    numbers = np.frombuffer(content.args[0].encode("latin-1"), dtype.args[0]).tolist()  # pickled as `_codecs.encode`
    return numbers[0] if value.kind == "scalar" else numbers


def _make_key_checking_loader(opcode: bytes, key_positions: slice) -> Callable[[Any], None]:
    """Hashing a nested tuple as a dict key can take exponential time, and huge integers can be chosen to collide."""

    def load_items(unpickler: Any) -> None:
        if not all(map(_is_cheap_key, unpickler.stack[key_positions])):
            raise pickle.UnpicklingError("a key is too long")
        pickle._Unpickler.dispatch[opcode[0]](unpickler)

    return load_items


def _is_cheap_key(key: Any) -> bool:
    if isinstance(key, str):
        return len(key) <= _MAX_KEY_LENGTH
    return key is None or abs(key) < 2**31


def _build_dispatch_table() -> dict[int, Any]:
    codes = [getattr(pickle, name)[0] for name in _ALLOWED_OPCODES.split()]
    table: dict[int, Any] = {code: pickle._Unpickler.dispatch[code] for code in codes}
    table[pickle.SETITEM[0]] = _make_key_checking_loader(pickle.SETITEM, slice(-2, -1))
    table[pickle.SETITEMS[0]] = _make_key_checking_loader(pickle.SETITEMS, slice(None, None, 2))
    return table


class _StubUnpickler(pickle._Unpickler):  # the C implementation allocates as much memory as a memo index asks for
    dispatch: ClassVar[dict[int, Any]] = _build_dispatch_table()

    def __init__(self, content: bytes) -> None:
        super().__init__(io.BytesIO(content))
        self._stub_classes: dict[str, type] = {}

    def find_class(self, module: str, name: str) -> type:
        path = f"{module}.{name}"
        if not _ALLOWED_GLOBALS.fullmatch(path):
            raise InputError(
                f"it names {path[:200].encode('unicode_escape').decode()}, and restricted mode reads only the classes "
                "of torch, ultralytics and classic YOLOv5"
            )
        if len(self._stub_classes) > _MAX_GLOBALS:
            raise pickle.UnpicklingError(f"it names more than {_MAX_GLOBALS:,} classes")
        if path not in self._stub_classes:
            self._stub_classes[path] = type(name, (PickleStub,), {"origin": module})
        return self._stub_classes[path]

    def persistent_load(self, storage: Any) -> Any:
        return storage
