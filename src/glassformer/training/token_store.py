"""Tokenized data on disk, as flat arrays that are mapped into memory and never loaded whole."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]


class TokenStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def write(self, name: str, rows: Iterable[Sequence[int]]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / name).open("wb") as file:
            for row in rows:
                file.write(np.asarray(row, np.int32).tobytes())

    def read(self, name: str) -> Ints:
        path = self.folder / name
        if not path.stat().st_size:
            return np.zeros(0, np.int32)  # an empty file cannot be mapped
        return np.asarray(np.memmap(path, np.int32, mode="r"))
