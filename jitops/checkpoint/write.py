"""Writing a checkpoint, all or nothing."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import shutil
import zipfile
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from jitops.checkpoint.schema import MANIFEST_ENTRY, VERSION, VERSION_ENTRY, Encoder


def as_path(path: Any) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"path must be a string or a path, got {type(path).__name__}")
    return os.path.expanduser(os.fsdecode(path))


@contextlib.contextmanager
def _replacing(path: str) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once it is whole and on the disk."""
    target = os.path.realpath(path)  # a link keeps pointing at the checkpoint
    if os.path.exists(target) and not os.path.isfile(target):
        raise ValueError(f"path must name a regular file, got {path!r}")
    folder, name = os.path.split(target)
    draft = os.path.join(folder, f".{name[:40]}.{secrets.token_hex(6)}.tmp")
    try:
        with open(draft, "xb") as file:
            with contextlib.suppress(OSError):  # no old file, or no modes on this file system
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.remove(draft)
        if isinstance(error, OSError) and error.errno:
            raise OSError(error.errno, error.strerror, path) from None
        raise
    with contextlib.suppress(OSError):  # not every system can sync a folder
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def save(path: str | os.PathLike[str], obj: Any) -> None:
    """Write `obj` to one ``.npz`` file, without pickle.

    The write is atomic: if it fails or the process is killed, a file already at `path` stays
    whole. Arrays on a GPU are copied to the host, which waits for them.

    Parameters
    ----------
    path : str or path
        Used as it is; no suffix is added.
    obj : object
        A module, an optimizer, a `Summary`, a ``jitops.state`` object or anything else with
        ``state_dict`` and ``load_state_dict``; an array, a number, a string, None or a
        `numpy.random.Generator`; or nested dicts, lists and tuples of them. Keys are strings or
        integers.

    Examples
    --------
    >>> model = jo.nn.Linear(3, 2)
    >>> jo.save("run.npz", {"model": model, "optimizer": jo.optim.Adam(model), "epoch": 4})
    >>> jo.load("run.npz")["epoch"]
    4
    """
    path = as_path(path)
    encoder = Encoder()
    manifest = json.dumps(encoder.encode(obj, "obj", "data"))
    entries: dict[str, np.ndarray] = {
        VERSION_ENTRY: np.array(VERSION, np.int64),
        MANIFEST_ENTRY: np.frombuffer(manifest.encode(), np.uint8),
        **encoder.arrays,
    }
    with _replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in entries.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
