"""The location of boxrt's caches."""

import os
from pathlib import Path


def get_cache_directory(kind: str) -> Path:
    return Path(os.environ.get("BOXRT_CACHE") or "~/.cache/boxrt").expanduser() / kind
