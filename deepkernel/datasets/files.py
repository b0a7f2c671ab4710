"""Users' own arrays."""

import zipfile
from pathlib import Path

import numpy as np


def read_array(path: Path, name: str) -> np.ndarray:
    """The array in a `.npy` file, or the one called `name` in a `.npz` file."""
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            if name in loaded:
                return loaded[name]
            names = ", ".join(loaded.files)
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(
            f"{path} is not a whole .npy or .npz file of plain arrays. Write it with numpy.save "
            "or numpy.savez, without object arrays."
        ) from error
    raise ValueError(f"{path} has no array named {name!r}. It has: {names}.")
