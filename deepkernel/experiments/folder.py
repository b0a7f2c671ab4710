"""A run's folder: who may write to it, and the record of what was run."""

import json
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

import filelock
import jax

from ..atomic import SCRATCH_FILES, replacing

_OUTPUTS = (
    "run.json",
    "metrics.json",
    "model.safetensors",
    "model.partial.safetensors",
    "models/*-seed*.safetensors",
    "checkpoints/*-seed*.safetensors",
    "checkpoints/*-seed*.json",
    "training.png",
    "spectrum.png",
    "gap.png",
)
_PACKAGES = ("deepkernel", "jax", "jaxlib", "equinox", "optax", "numpy", "scikit-learn")


@contextmanager
def claimed(
    folder: Path, resolved: dict[str, Any], *, resume: bool, overwrite: bool
) -> Iterator[None]:
    """Hold `folder` against other processes, and write each variant's config to `run.json`."""
    if resume and overwrite:
        raise ValueError("--resume keeps the earlier run and --overwrite deletes it. Choose one.")
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / ".lock", timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise FileExistsError(f"Another run is writing to {folder}. Use another --out.") from None
    try:
        _start(folder, resolved, resume, overwrite)
        yield
    finally:
        lock.release()


def _start(folder: Path, resolved: dict[str, Any], resume: bool, overwrite: bool) -> None:
    record = folder / "run.json"
    earlier = [path for pattern in _OUTPUTS for path in folder.glob(pattern)]
    starts = []
    if resume and record.exists():
        saved = json.loads(record.read_text(encoding="utf-8"))
        _require_same_run(folder, saved["configs"], resolved)
        starts = saved["starts"]
    elif earlier and not overwrite:
        raise FileExistsError(
            f"{folder} holds an earlier run. Use another --out, --resume to go on with it, or "
            "--overwrite to delete all of it."
        )
    else:
        for path in earlier:  # the record first, so that half a run cannot be resumed
            path.unlink()
    for part in ("", "models/", "checkpoints/"):
        for path in folder.glob(part + SCRATCH_FILES):
            path.unlink()
    versions = {name: metadata.version(name) for name in _PACKAGES}
    versions |= {"python": platform.python_version(), "device": jax.devices()[0].device_kind}
    write_json(record, {"configs": resolved, "starts": [*starts, versions]})


def _require_same_run(folder: Path, saved: dict[str, Any], given: dict[str, Any]) -> None:
    changes = (
        ["the list of variants"]
        if list(saved) != list(given)
        else [
            f"{key} of variant {name}"
            for name, config in given.items()
            for key in config
            if config[key] != saved[name].get(key)
            and not (key == "seeds" and config[key] > saved[name][key])
        ]
    )
    if changes:
        raise ValueError(
            f"{folder} cannot be resumed, since {changes[0]} differs from its run.json. Restore "
            "the config, data and options, or use another --out."
        )


def write_json(path: Path, content: Any) -> None:
    with replacing(path) as file:
        file.write(f"{json.dumps(content, indent=2)}\n".encode())
