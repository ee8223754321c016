"""A run may come from someone else. Its code is executed, and its cluster joined, only if this user trusts them."""

import hashlib
from pathlib import Path
from typing import Any

from ghostgraft.errors import InputError
from ghostgraft.workers.cache.paths import get_cache_directory


def mark_trusted(*texts: str | None) -> None:
    """Record that this user trusts `texts`: a block's source, a benchmark command or an address. None is skipped."""
    for text in filter(None, texts):
        marker = _get_marker_path(text)
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()


def check_code_trusted(model_spec: dict[str, Any]) -> None:
    """Raise InputError if the stored `model_spec` holds source code that this user has not trusted."""
    code = model_spec.get("block")
    if code and not _get_marker_path(str(code)).exists():
        raise InputError(
            "This run holds Python code that was not given on this machine: `block` in its run.json. "
            "Read it, and allow it with `ghostgraft trust RUN`."
        )


def check_command_trusted(benchmark_command: str | None) -> None:
    """Raise InputError if the stored `benchmark_command` is one that this user has not trusted."""
    if benchmark_command and not _get_marker_path(benchmark_command).exists():
        raise InputError(
            "This run holds a command that was not given on this machine: `benchmark_command` in its run.json. "
            "Read it, and allow it with `ghostgraft trust RUN`."
        )


def check_address_trusted(address: str | None) -> None:
    """Raise InputError if the stored `address` is that of a cluster which this user has not trusted."""
    if address and address not in ("auto", "local") and not _get_marker_path(address).exists():
        raise InputError(f"This run used the cluster at {address!r}. Give that as --address, or give --address local.")


def _get_marker_path(text: str) -> Path:
    return get_cache_directory() / "trusted" / hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
