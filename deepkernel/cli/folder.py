"""A run's folder: who may write to it, which files are the run's, and what was run."""

import itertools
import json
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import jax

from ..atomic import leftovers, replacing
from .config import RunConfig

_RECORD = "run.json"
_MODULES = {name: name for name in ("deepkernel", "jax", "jaxlib", "equinox", "optax", "numpy")}
_MODULES["scikit-learn"] = "sklearn"


class TrialFiles(NamedTuple):
    """Their names, relative to the folder."""

    model: str
    partial: str
    checkpoint: str
    notes: str


def trial_files(configs: dict[str, Any], variant: str, seed: int) -> TrialFiles:
    stem = f"{variant}-seed{seed}"
    is_first = variant == next(iter(configs)) and seed == configs[variant]["seed"]
    model = "model" if is_first else f"models/{stem}"
    return TrialFiles(
        f"{model}.safetensors",
        f"{model}.partial.safetensors",
        f"checkpoints/{stem}.safetensors",
        f"checkpoints/{stem}.json",
    )


def _trials(configs: dict[str, Any]) -> list[TrialFiles]:
    return [
        trial_files(configs, variant, config["seed"] + index)
        for variant, config in configs.items()
        for index in range(config["seeds"])
    ]


def _reports(configs: dict[str, Any]) -> list[str]:
    has_gaps = any(config["report"]["gap_at"] for config in configs.values())
    return ["metrics.json", "training.png", "spectrum.png", *["gap.png"] * has_gaps]


def _possible_files(configs: dict[str, Any]) -> list[str]:
    return [*_reports(configs), *itertools.chain(*_trials(configs))]


def _files_of_format_1(path: Path, configs: dict[str, Any]) -> list[str]:
    """It has no list of them, but each trial's notes tell how far that got."""
    names = _reports(configs)
    for trial in _trials(configs):
        if (path / trial.notes).exists():
            is_over = "metrics" in json.loads((path / trial.notes).read_text(encoding="utf-8"))
            names += [trial.notes, trial.checkpoint, trial.model if is_over else trial.partial]
    return [name for name in names if (path / name).exists()]


class RunFolder:
    """Each file is listed in `run.json` before it is written, and no other is ever touched."""

    def __init__(self, path: Path, record: dict[str, Any]) -> None:
        self.path, self._record = path, record

    def claim(self, name: str) -> Path:
        """The path of a file that is about to be written."""
        if name not in self._record["files"]:
            self.require_free([name])
            self._record["files"].append(name)
            self.write_record()
        return self.path / name

    def owns(self, name: str) -> bool:
        return name in self._record["files"] and (self.path / name).exists()

    def remove(self, *names: str) -> None:
        """Delete those of these files that are the run's."""
        own = set(names) & set(self._record["files"])
        for name in own:
            (self.path / name).unlink(missing_ok=True)
        self._record["files"] = [name for name in self._record["files"] if name not in own]
        self.write_record()

    def require_free(self, names: list[str]) -> None:
        for name in names:
            if name not in self._record["files"] and os.path.lexists(self.path / name):
                raise FileExistsError(_not_ours(self.path / name))

    def write_record(self) -> None:
        write_json(self.path / _RECORD, self._record)


@contextmanager
def claimed(
    path: Path, configs: dict[str, Any], *, resume: bool, overwrite: bool
) -> Iterator[RunFolder]:
    """Hold the folder against other processes, and write each variant's config to `run.json`."""
    if resume and overwrite:
        raise ValueError("--resume keeps the earlier run and --overwrite deletes it. Choose one.")
    path.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path / ".deepkernel.lock", timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise FileExistsError(f"Another run is writing to {path}. Use another --out.") from None
    try:
        yield _start(path, configs, resume, overwrite)
    finally:
        lock.release()


def _start(path: Path, configs: dict[str, Any], resume: bool, overwrite: bool) -> RunFolder:
    earlier = _earlier_record(path)
    record = earlier or {"configs": configs, "starts": [], "files": []}
    folder = RunFolder(path, record)
    if earlier and not (resume or overwrite):
        raise FileExistsError(
            f"{path} holds an earlier run. Use another --out, --resume to go on with it, or "
            "--overwrite to delete the files that it wrote."
        )
    if resume:
        _require_same_run(path, record["configs"], configs)
    folder.require_free(_possible_files(configs))
    for name in [_RECORD, *record["files"]]:
        for scratch in leftovers(path / name):
            scratch.unlink()
    if earlier and overwrite:
        # The record stays until its files are gone, so a kill leaves none of them without owner.
        folder.remove(*record["files"])
        record["starts"] = []
    versions = {name: import_module(module).__version__ for name, module in _MODULES.items()}
    versions |= {"python": platform.python_version(), "device": jax.devices()[0].device_kind}
    record |= {"configs": configs, "starts": [*record["starts"], versions]}
    folder.write_record()
    return folder


def _earlier_record(path: Path) -> dict[str, Any] | None:
    if not os.path.lexists(path / _RECORD):
        return None
    try:
        record = json.loads((path / _RECORD).read_text(encoding="utf-8"))
        record["starts"][0]["deepkernel"]  # other tools write a run.json too
        configs = record["configs"]
        listed = record["files"] if "files" in record else _files_of_format_1(path, configs)
        possible = set(_possible_files(configs))
        return {**record, "files": [name for name in listed if name in possible]}
    except (OSError, ValueError, TypeError, LookupError, AttributeError):
        raise FileExistsError(_not_ours(path / _RECORD)) from None


def _not_ours(path: Path) -> str:
    return (
        f"This run would replace {path}, which no run has recorded as its own. Move that file, or "
        "use another --out."
    )


def _require_same_run(folder: Path, saved: dict[str, Any], given: dict[str, Any]) -> None:
    changes = ["the list of variants"] if list(saved) != list(given) else []
    for name, config in () if changes else given.items():
        # An earlier version may have left out keys that had their defaults.
        earlier = {key: value for key, value in saved[name].items() if key != "data_digest"}
        earlier = saved[name] | RunConfig.model_validate(earlier).as_json()
        earlier["seeds"] = max(earlier["seeds"], config["seeds"])
        changes += [f"{key} of variant {name}" for key in config if config[key] != earlier.get(key)]
    if changes:
        raise ValueError(
            f"{folder} cannot be resumed, since {changes[0]} differs from its run.json. Restore "
            "the config, data and options, or use another --out."
        )


def write_json(path: Path, content: Any) -> None:
    with replacing(path) as file:
        file.write(f"{json.dumps(content, indent=2)}\n".encode())
