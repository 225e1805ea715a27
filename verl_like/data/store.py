"""Many rows without many Python objects."""

import pickle
import tempfile
import weakref
from array import array
from typing import Generic, TypeVar

from verl_like.data.files import Record
from verl_like.data.text_files import MAX_ROW_BYTES

Item = TypeVar("Item")
IN_MEMORY_BYTES = 128 * 2**20


class RowStore(Generic[Item]):
    """Rows as bytes, in memory while they are few and then in an unnamed temporary file."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = array("q", [0])

    def append(self, item: Item, origin: Record) -> None:
        data = pickle.dumps(item, pickle.HIGHEST_PROTOCOL)
        if len(data) > MAX_ROW_BYTES:
            raise origin.error(f"a row may have at most {MAX_ROW_BYTES >> 20} MiB.")
        self._file.seek(self._offsets[-1])
        self._file.write(data)
        self._offsets.append(self._file.tell())

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Item:
        start = self._offsets[index]
        end = self._offsets[index + 1]
        self._file.seek(start)
        return pickle.loads(self._file.read(end - start))
