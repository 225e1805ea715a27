"""A fingerprint of rows, by which a resumed run knows whether its data is still the same."""

import hashlib
import json
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np


class RowDigest:
    """Only the rows' content and order count. Their file's name, format and date do not."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        self._encoder = json.JSONEncoder(default=_stable_form, skipkeys=True)

    def add(self, columns: Mapping[str, Any]) -> None:
        filled = sorted((str(name), value) for name, value in columns.items() if value is not None)
        self._hash.update(self._encoder.encode(filled).encode())

    def of_subset(self, row_numbers: np.ndarray) -> str:
        """The fingerprint of the rows that were added, of which a run uses those with these numbers."""
        whole = self._hash.copy()
        whole.update(row_numbers.astype("<i8").tobytes())
        return whole.hexdigest()[:32]


def _stable_form(value: Any) -> Any:
    """What JSON has no type for. An object's `repr` would not do, as it may hold an address."""
    if hasattr(value, "tobytes"):  # an array or an image
        value = value.tobytes()
    if isinstance(value, bytes):
        return zlib.crc32(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    return type(value).__name__
