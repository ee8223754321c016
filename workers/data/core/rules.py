"""The mechanism by which legacy.py replaces a reading rule with that of an earlier release."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from types import MappingProxyType
from typing import Any

type Overrides = Mapping[Callable[..., Any], Callable[..., Any]]  # replacements, by the `allow_override` function

_overrides: ContextVar[Overrides] = ContextVar("overrides", default=MappingProxyType({}))


def allow_override[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Marks a function that `override_rules` can replace."""

    @wraps(function)
    def dispatch(*args: P.args, **kwargs: P.kwargs) -> R:
        implementation: Callable[P, R] = _overrides.get().get(dispatch, function)
        return implementation(*args, **kwargs)

    return dispatch


@contextmanager
def override_rules(overrides: Overrides) -> Iterator[None]:
    """Applies `overrides` in the current thread only."""
    token = _overrides.set(overrides)
    try:
        yield
    finally:
        _overrides.reset(token)
