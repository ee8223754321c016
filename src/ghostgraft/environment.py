"""Temporary overrides of process-wide state, for libraries that can be configured in no other way."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def override_environment(**variables: str) -> Iterator[None]:
    """Set environment variables for the duration of the context.

    On exit the whole environment is restored, including any variable that the code in the context changed: Ray and
    ultralytics both write to it.
    """
    original = dict(os.environ)
    try:
        os.environ.update(variables)
        yield
    finally:
        # Only differences are written, so that other threads never see an empty environment.
        for name in os.environ.keys() - original.keys():
            del os.environ[name]
        for name, value in original.items():
            if os.environ.get(name) != value:
                os.environ[name] = value


@contextmanager
def override_attribute(target: object, name: str, value: Any) -> Iterator[None]:
    """Set an existing attribute for the duration of the context.

    Args:
        target: The module, class or instance that has the attribute.
        name: The attribute's name.
        value: Its temporary value.
    """
    original = getattr(target, name)
    setattr(target, name, value)
    try:
        yield
    finally:
        setattr(target, name, original)
