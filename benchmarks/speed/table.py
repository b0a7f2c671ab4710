"""Speed and scale on whatever device JAX finds, beside PyTorch and GPyTorch where installed.

It writes speed.json, speed.md and speed.png to the device's folder in benchmarks/results. With
--case, the other cases' results stay as they are there. --earlier is a folder with another
version of the package. Each measurement has a new process.
"""

import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from ..timing import fresh
from ..uci import LARGE
from . import startup

CASES = ["step", "laplacian", "startup", "rows", "product", "ridge", "pf", "race"]
TOLERANCE = 2e-2  # of a float32 result against float64; the table has each one's own error
COLUMNS = {
    "Run, s": ("seconds", "{:.3g}"),
    "Compile, s": ("compile_seconds", "{:.1f}"),
    "Peak, MB": ("peak_mb", "{:,.0f}"),
    "Share of matmul rate": ("share", "{:.0%}"),
    "Peer": ("peer", "{}"),
    "Peer ÷ ours": ("speedup", "{:.2f}"),
    "Earlier ÷ ours": ("gain", "{:.2f}"),
    "Error against float64": ("error", "{:.0e}"),
    "Note": ("note", "{}"),
}


def measured(cases, uci, earlier):
    """The name and the result of each row of the table."""
    if "step" in cases:
        step, with_pf = fresh("speed.training.steps")
        if earlier is not None:
            before = fresh("speed.training.steps", package=earlier)[0]
            step["gain"] = before["seconds"] / step["seconds"]
        yield "Training step", step
        yield "Training step with the PF term", with_pf
        yield "Small step", small_step(earlier)
    if "laplacian" in cases:
        for size in (10, 100, 784):
            yield f"Laplacian Gram, D={size}", fresh("speed.kernels.laplacian", size)
    if "startup" in cases:
        yield from startup.cases(earlier)
    if "rows" in cases:
        for rows in (100_000, 1_000_000):
            yield f"Epoch, {rows:,} rows", fresh("speed.training.epoch", rows)
            yield f"Predict, {rows:,} rows", fresh("speed.training.predict", rows)
    if "product" in cases:
        yield "Gram times vector, 30,000²", fresh("speed.kernels.tiled_product")
    if "ridge" in cases:
        yield "Ridge, 1,000,000 rows, 4,000 centers", fresh("speed.kernels.iterative_ridge")
    if "pf" in cases:
        yield "PF norm, 5,600 block rows", fresh("speed.kernels.block_pf_norm")
    if "race" in cases:
        for name in LARGE:
            if row := race(uci, name, earlier):
                yield f"To DKL's RMSE, {name}", row


def small_step(earlier):
    """On all cores and on one, in turns."""
    kinds = [(False, None), (True, None), *[(False, earlier)] * (earlier is not None)]
    runs = [
        [fresh("speed.training.small_step", alone, package=folder) for alone, folder in kinds]
        for _ in range(3)
    ]
    ours, alone, *before = np.median(runs, axis=0).tolist()
    row = {"seconds": ours, "note": f"{ours / alone:.2f} of the time on one core"}
    return row | ({"gain": before[0] / ours} if before else {})


def race(uci, name, earlier, seconds=30):
    """The shortest schedule that reaches the RMSE that DKL has after `seconds`."""
    try:
        goal = None if uci is None else fresh("speed.race.dkl_rmse", uci, name, seconds)
    except ModuleNotFoundError as error:
        return print(f"The race on {name} is skipped: {error}")
    if goal is None:
        return print(f"The race on {name} is skipped: it needs --uci.")
    for steps in (500, 1000, 2000, 4000, 8000, 16000):
        row = fresh("speed.race.train", uci, name, steps)
        row["note"] = f"{steps} steps: RMSE {row['rmse']:.4f}, to DKL's {goal:.4f}"
        if row["rmse"] <= goal:
            total = row["seconds"] + row["compile_seconds"]
            if earlier is not None:
                before = fresh("speed.race.train", uci, name, steps, package=earlier)
                row["gain"] = (before["seconds"] + before["compile_seconds"]) / total
            return {**row, "peer": f"DKL, {seconds} s", "speedup": seconds / total}
    return row


def table(report):
    lines = [["Case", *COLUMNS], ["---"] * (1 + len(COLUMNS))]
    for name, row in report["cases"].items():
        lines.append([name, *(f.format(row[k]) if k in row else "" for k, f in COLUMNS.values())])
    machine = ", ".join(f"{key} {value}" for key, value in report["machine"].items())
    heading = f"{machine}. A float32 matmul runs at {report['matmul_rate'] / 1e9:.0f} GFLOP/s.\n\n"
    return heading + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def plot(report):
    figure = Figure(figsize=(11, 3.8), dpi=100, layout="constrained")
    titles = {"speedup": "Peer's time ÷ ours", "share": "Share of the matmul rate"}
    for axes, (key, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        values = {name: row[key] for name, row in report["cases"].items() if key in row}
        axes.bar_label(axes.barh(list(values), list(values.values())), fmt="%.2f", padding=2)
        axes.axvline(1, color="gray")
        axes.invert_yaxis()
        axes.set(title=title, xscale="log" if key == "speedup" and values else "linear")
    return figure


def main(
    uci: Path | None = None,
    case: list[str] | None = None,
    earlier: Path | None = None,
    out: Path | None = None,
):
    if unknown := set(case or ()) - set(CASES):
        raise SystemExit(f"There is no case {unknown.pop()!r}. The cases are {', '.join(CASES)}.")
    path = (out or fresh("timing.results_folder")) / "speed.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    report = {"machine": fresh("timing.machine"), "cases": {}}
    report["matmul_rate"] = fresh("timing.matmul_rate")
    if case and path.exists():
        kept = json.loads(path.read_text())
        report["cases"] = kept["cases"] if kept["machine"] == report["machine"] else {}
    for name, row in measured(case or CASES, uci, earlier):
        if "operations" in row:
            rate = row.get("matmul_rate", report["matmul_rate"])
            row["share"] = row["operations"] / row["seconds"] / rate
        print(name, row, flush=True)
        report["cases"][name] = row
        path.write_text(json.dumps(report, indent=1) + "\n")
    path.with_suffix(".md").write_text(table(report), encoding="utf-8")
    plot(report).savefig(path.with_suffix(".png"))
    print(table(report))
    wrong = [name for name, row in report["cases"].items() if not row.get("error", 0) < TOLERANCE]
    if wrong:
        raise SystemExit(f"These disagree with float64: {', '.join(wrong)}")
