"""The disk cache of compiled kernels, for both devices.

Each build is one file, named by a hash of all that went into it, written under a temporary name
and renamed. There is no index for concurrent processes to disagree about. A file that is missing,
damaged or unwritable costs a compile and nothing else.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import pickle
import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import config, serialize
from numba.core.caching import NullCache

_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_dir() -> Path | None:
    """The folder that holds compiled kernels, or None if caching is off."""
    chosen = os.environ.get("JITOPS_CACHE_DIR")
    if chosen is not None:
        return Path(chosen) if chosen else None
    base = (
        os.environ.get("NUMBA_CACHE_DIR")
        or os.environ.get("LOCALAPPDATA" if os.name == "nt" else "XDG_CACHE_HOME")
        or os.path.expanduser("~/.cache")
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
        *(repr(getattr(config, name, None)) for name in settings),
    )


class DiskCache(NullCache):
    """Takes the place of a Numba dispatcher's own cache.

    `key` identifies the source and the options. `pack` turns a build into something picklable, or
    None if it must not be stored; `unpack` reverses that, given Numba's target context.
    """

    def __init__(
        self, key: str, pack: Callable[[Any], Any], unpack: Callable[[Any, Any], Any]
    ) -> None:
        self._key, self._pack, self._unpack = key, pack, unpack
        self._processor: object = None

    def _name(self, signature: Any) -> str:
        identity = (self._key, str(signature), self._processor, _toolchain())
        return hashlib.sha256(repr(identity).encode()).hexdigest()[:40] + ".kernel"

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        folder = cache_dir()
        if folder is None:
            return None
        self._processor = target_context.codegen().magic_tuple()
        name = self._name(sig)
        try:
            stored = (folder / name).read_bytes()
        except OSError:
            return None
        digest, payload = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        if hashlib.sha256(name.encode() + payload).digest() != digest:
            return None
        try:
            return self._unpack(target_context, pickle.loads(payload))
        except (ImportError, AttributeError):  # built from a module that this process lacks
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        folder = cache_dir()
        packed = None if folder is None else self._pack(data)
        if folder is None or packed is None:
            return
        name, payload = self._name(sig), serialize.dumps(packed)
        draft = folder / f"{uuid.uuid4().hex}.draft"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(hashlib.sha256(name.encode() + payload).digest() + payload)
            draft.replace(folder / name)
        except OSError:
            with contextlib.suppress(OSError):
                draft.unlink()
