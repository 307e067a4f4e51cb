"""Byte strings of any length in one memory-mapped file: NAME.bin, with their boundaries in NAME.index.npy."""

import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray


class RecordWriter:
    def __init__(self, folder: Path, name: str) -> None:
        self._index = folder / f"{name}.index.npy"
        self._file, self._ends = (folder / f"{name}.bin").open("wb"), [0]

    def append(self, record: bytes) -> None:
        self._ends.append(self._ends[-1] + self._file.write(record))

    def close(self) -> None:
        with self._file, self._index.open("wb") as index:
            np.save(index, np.array(self._ends, dtype="<i8"))
            for file in (self._file, index):
                file.flush()
                os.fsync(file.fileno())


class Records:
    def __init__(self, folder: Path, name: str) -> None:
        """Raises OSError or ValueError if the files are incomplete."""
        path, self._ends = folder / f"{name}.bin", np.load(folder / f"{name}.index.npy", mmap_mode="r")
        if path.stat().st_size != self._ends[-1]:
            raise ValueError(f"{path} is not as long as its index says")
        self._data = np.memmap(path, np.uint8, "r") if self._ends[-1] else np.empty(0, np.uint8)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, number: int) -> NDArray[np.uint8]:
        return self._data[self._ends[number] : self._ends[number + 1]]
