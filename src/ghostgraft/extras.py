"""The checks for the optional extras."""

import sys
from importlib import import_module
from importlib.util import find_spec

from ghostgraft.errors import InputError

_SEARCH_MODULES = ("torch", "torchvision", "ray", "ultralytics", "cv2", "optuna", "safetensors", "scipy")


def require_search_extra(operation: str) -> None:
    """Raise InputError unless the libraries that `operation` needs are installed. Of those, it imports only OpenCV."""
    missing_modules = [name for name in _SEARCH_MODULES if find_spec(name) is None]
    if missing_modules:
        environment = "" if sys.version_info[:2] == (3, 14) else " in a Python 3.14 environment"
        raise InputError(
            f"`{operation}` needs the search extra, and {missing_modules[0]} is not installed. "
            f'From a clone of ghostgraft, run `make install`, or `pip install ".[search]"`{environment}.'
        )
    try:
        import_module("cv2")
    except ImportError as error:
        raise InputError(
            f"OpenCV does not load ({error}). Without a desktop's libraries, use its headless build: "
            "`pip uninstall opencv-python opencv-python-headless && pip install opencv-python-headless`."
        ) from error


def require_openvino_extra(operation: str) -> None:
    """Raise InputError unless OpenVINO and its quantizer are installed. It imports neither."""
    for name in ("openvino", "nncf"):
        if find_spec(name) is None:
            raise InputError(
                f"{operation} needs the openvino extra, and {name} is not installed. "
                'From a clone of ghostgraft, run `make install`, or `pip install ".[search,openvino]"`.'
            )
