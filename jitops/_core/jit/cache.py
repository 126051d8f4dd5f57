"""The disk cache of compiled kernels, for both devices.

Each build is one file, named by a hash of all that went into it, written under a temporary name
and renamed. There is no index for concurrent processes to disagree about. A file that is missing,
damaged or unwritable costs a compile and nothing else.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import pickle
import sys
import uuid
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np

LIMIT = 1 << 29  # bytes
_PRUNE_EVERY = 50  # builds, since listing a full folder takes a tenth of the time of one
_NAME = 40  # characters
_stores = itertools.count()
_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_dir() -> Path | None:
    """The folder that holds compiled kernels, or None if caching is off."""
    chosen = os.environ.get("JITOPS_CACHE_DIR")
    if chosen is not None:
        return Path(os.path.expanduser(chosen)) if chosen else None
    base = os.path.expanduser(
        os.environ.get("NUMBA_CACHE_DIR")
        or os.environ.get("LOCALAPPDATA" if os.name == "nt" else "XDG_CACHE_HOME")
        or "~/.cache"
    )
    return None if base.startswith("~") else Path(base, "jitops")


def _toolchain() -> tuple[object, ...]:
    """What changes the machine code besides the source and the processor."""
    settings = ("BOUNDSCHECK", "OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "DEBUGINFO_DEFAULT")
    return (
        sys.version,
        numba.__version__,
        llvmlite.__version__,
        np.__version__,
        *(repr(getattr(numba.config, name, None)) for name in settings),
    )


def _path(identity: object) -> Path | None:
    name = hashlib.sha256(repr((identity, _toolchain())).encode()).hexdigest()[:_NAME]
    folder = cache_dir()
    return folder and folder / f"{name}.kernel"


def _digest(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()


def load(identity: object) -> Any:
    """The build stored for `identity`, whose ``repr`` tells it from all others; or None."""
    if (path := _path(identity)) is None:
        return None
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # which says that it is still in use
    digest, payload = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    try:
        return pickle.loads(payload) if _digest(path, payload) == digest else None
    except (ImportError, AttributeError):  # built from a module that this process lacks
        return None


def store(identity: object, payload: bytes) -> None:
    """Keep a pickled build."""
    if (path := _path(identity)) is None:
        return
    draft = path.with_name(f"{uuid.uuid4().hex}.draft")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(_digest(path, payload) + payload)
        draft.replace(path)
        if next(_stores) % _PRUNE_EVERY == 0:
            _prune(path.parent)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()


def _prune(folder: Path) -> None:
    """Remove the builds used least recently, until the rest are within the `LIMIT`."""
    builds = []
    for path in folder.glob("?" * _NAME + ".kernel"):
        with contextlib.suppress(OSError):  # another process may be at it too
            builds.append(((found := path.stat()).st_mtime, found.st_size, path))
    excess = sum(size for _, size, _ in builds) - LIMIT
    for _, size, path in sorted(builds):
        if excess <= 0:
            break
        path.unlink(missing_ok=True)
        excess -= size
