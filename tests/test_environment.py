import os
from types import SimpleNamespace

import pytest

from ghostgraft.environment import override_attribute, override_environment


def test_whole_environment_is_restored_after_an_error(monkeypatch):
    monkeypatch.setenv("TEST_OVERRIDDEN", "old")
    monkeypatch.setenv("TEST_DELETED", "old")
    original = dict(os.environ)
    with pytest.raises(ZeroDivisionError), override_environment(TEST_OVERRIDDEN="new", TEST_ADDED="new"):
        assert (os.environ["TEST_OVERRIDDEN"], os.environ["TEST_ADDED"]) == ("new", "new")
        os.environ["TEST_SET_BY_LIBRARY"] = "new"
        del os.environ["TEST_DELETED"]
        raise ZeroDivisionError
    assert dict(os.environ) == original


def test_attribute_is_restored_after_an_error():
    target = SimpleNamespace(value="old")
    with pytest.raises(ZeroDivisionError), override_attribute(target, "value", "new"):
        assert target.value == "new"
        raise ZeroDivisionError
    assert target.value == "old"
