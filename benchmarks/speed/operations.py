"""Every public operation: its first call and its steady state, beside the fastest peer.

It writes operations.json and operations.md to the device's folder in benchmarks/results. With
--case, only those whose names hold that text are run again. --earlier is a folder with another
version of the package. Each measurement has a new process.
"""

import json
import time
from pathlib import Path

from ..timing import fresh, median_seconds

_SECONDS_FOR_REPEATS = 2


def sizes():
    from .calls import CASES

    return {name: sizes for name, (_, sizes) in CASES.items()}


def measure(name, size, with_peers):
    import jax

    from .calls import CASES

    def once(call):
        start = time.perf_counter()
        jax.block_until_ready(call())
        return time.perf_counter() - start

    ours, builders = CASES[name][0](size)
    first, peers = once(ours), {}
    if (second := once(ours)) > _SECONDS_FOR_REPEATS and not builders:
        return {"first": first, "steady": second}
    for peer, build in builders.items() if with_peers else ():
        try:
            peers[peer] = build()
        except ModuleNotFoundError as error:
            print(f"{peer} is skipped: {error}")
    repeats = 5 if second < _SECONDS_FOR_REPEATS / 5 else 2
    steady, *theirs = median_seconds([ours, *peers.values()], repeats)
    return {"first": first, "steady": steady, "peers": dict(zip(peers, theirs, strict=True))}


def table(rows):
    lines = [
        "| Operation | Size | First call, s | Steady, ms | Earlier ÷ ours, first | Steady "
        "| Fastest peer | Peer ÷ ours, steady |",
        "|---" * 8 + "|",
    ]
    for name, by_size in rows.items():
        for size, row in by_size.items():
            earlier, peers = row.get("earlier"), row.get("peers")
            cells = [name, f"{int(size):,}", f"{row['first']:.2f}"]
            cells.append(f"{float(format(1e3 * row['steady'], '.3g')):,g}")
            cells += [f"{earlier[k] / row[k]:.1f}" if earlier else "" for k in ("first", "steady")]
            peer = min(peers, key=peers.get) if peers else ""
            cells += [peer, peer and f"{peers[peer] / row['steady']:.2f}"]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def main(case: list[str] | None = None, earlier: Path | None = None, out: Path | None = None):
    path = (out or fresh("timing.results_folder")) / "operations.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    report = {"machine": fresh("timing.machine"), "cases": {}}
    if (
        case
        and path.exists()
        and (kept := json.loads(path.read_text()))["machine"] == report["machine"]
    ):
        report = kept
    for name, its_sizes in fresh("speed.operations.sizes").items():
        for size in its_sizes if not case or any(text in name for text in case) else ():
            row = fresh("speed.operations.measure", name, size, True)
            if earlier is not None:
                row["earlier"] = fresh(
                    "speed.operations.measure", name, size, False, package=earlier
                )
            print(name, size, row, flush=True)
            report["cases"].setdefault(name, {})[str(size)] = row
            path.write_text(json.dumps(report, indent=1) + "\n")
    path.with_suffix(".md").write_text(table(report["cases"]), encoding="utf-8")
    print(table(report["cases"]))
