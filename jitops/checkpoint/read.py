"""Reading a checkpoint, and saying what is wrong with a file that is not one."""

from __future__ import annotations

import contextlib
import io
import json
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from jitops.checkpoint.schema import MANIFEST_ENTRY, VERSION, VERSION_ENTRY, decode

_ZIP_MAGIC = b"PK\x03\x04"


@contextlib.contextmanager
def _failing_as(cause: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # zipfile and NumPy raise a dozen types on bad bytes
        raise ValueError(f"{cause} ({error})") from error


def read_file(path: str) -> Any:
    """The whole contents of a checkpoint. A `ValueError` gives the cause, but not the path."""
    with open(path, "rb") as file:
        start = file.read(len(_ZIP_MAGIC))
        if not _ZIP_MAGIC.startswith(start):
            raise ValueError("it is not a jitops checkpoint, nor any other .npz file")
        with _failing_as("it is cut short or damaged"):
            archive = zipfile.ZipFile(file)

        def read(entry: str) -> np.ndarray:
            # Read whole, so that the checksum is verified before the header is believed.
            content = io.BytesIO(archive.read(f"{entry}.npy"))
            return np.lib.format.read_array(content, allow_pickle=False)

        if f"{VERSION_ENTRY}.npy" not in archive.namelist():
            raise ValueError(f"it is not a jitops checkpoint: it has no entry {VERSION_ENTRY!r}")
        with _failing_as("it is damaged"):
            version = read(VERSION_ENTRY).item()
            if type(version) is not int or version < 1:
                raise ValueError(f"its format version is {version!r}")
        if version > VERSION:
            raise ValueError(
                f"its format version {version} is newer than {VERSION}, the latest that this "
                "release reads: upgrade jitops"
            )
        with _failing_as("it is damaged"):
            return decode(json.loads(read(MANIFEST_ENTRY).tobytes()), read)
