"""Jobs side by side, under one progress bar. One network's steps cannot fill two cores."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import jax
from tqdm import tqdm

from .. import devices
from ..training.progress import progress_bar


@dataclass(frozen=True)
class Crew:
    pool: ThreadPoolExecutor
    bar: tqdm
    stopped: threading.Event = field(default_factory=threading.Event)

    def start(self, job: Callable[..., Any], *arguments: Any) -> Future:
        x64, device = jax.enable_x64.value, jax.default_device.value  # these are set by thread

        def run() -> Any:
            with jax.enable_x64(x64), jax.default_device(device):
                return job(*arguments)

        return self.pool.submit(run)

    def advance(self, steps: int) -> None:
        with self.bar.get_lock():
            self.bar.update(steps)


def results(jobs: Sequence[Future]) -> list[Any]:
    """In short waits, since once Polars is imported, Ctrl-C no longer ends a long one."""
    while True:
        done, pending = wait(jobs, 0.1, FIRST_EXCEPTION)
        if not pending:
            return [job.result() for job in jobs]
        for job in done:
            job.result()  # which raises its error


@contextmanager
def crew(steps: int, progress: bool | None) -> Iterator[Crew]:
    """After Ctrl-C or an error nothing is waited for. Running jobs stop at their next check."""
    with devices.undivided_cores(), progress_bar(0, steps, progress) as bar:
        own = Crew(ThreadPoolExecutor(devices.usable_cores()), bar)
        try:
            yield own
        finally:
            own.stopped.set()
            own.pool.shutdown(wait=False, cancel_futures=True)
