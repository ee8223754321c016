"""The location of this machine's cache."""

import os
from pathlib import Path


def get_cache_directory() -> Path:
    """Return GHOSTGRAFT_CACHE if it is set, and otherwise the platform's cache directory for this user.

    The default depends on HOME, so a process that is started with another HOME must be given GHOSTGRAFT_CACHE.
    """
    if directory := os.environ.get("GHOSTGRAFT_CACHE"):
        return Path(directory)
    import platformdirs  # most commands use no cache, and start faster without this import

    return platformdirs.user_cache_path("ghostgraft", appauthor=False)
