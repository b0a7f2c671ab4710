"""Speed and scale on whatever device JAX finds, beside PyTorch and GPyTorch where installed.

python benchmarks/speed.py [--uci UCI_FOLDER] [--cases step laplacian ...]

It writes speed.json, speed.md and speed.png to benchmarks/results. With --cases, the other cases'
results stay as they are there. Each measurement has a new process, and so its own peak memory.
"""

import argparse
import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path

from matplotlib.figure import Figure
from uci import LARGE

TOLERANCE = 2e-2  # of a float32 result against float64; the table has each one's own error
COLUMNS = {
    "Run, s": ("seconds", "{:.3g}"),
    "Compile, s": ("compile_seconds", "{:.1f}"),
    "Peak, MB": ("peak_mb", "{:,.0f}"),
    "Share of matmul rate": ("share", "{:.0%}"),
    "Peer": ("peer", "{}"),
    "Peer ÷ ours": ("speedup", "{:.2f}"),
    "Error against float64": ("error", "{:.0e}"),
    "Note": ("note", "{}"),
}


def _call(name, arguments):
    module, function = name.rsplit(".", 1)
    return getattr(import_module(module), function)(*arguments)


def fresh(name, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_call, name, arguments).result()


def measured(cases, uci):
    """The name and the result of each row of the table."""
    if "step" in cases:
        step, with_pf = fresh("cases.training.steps")
        yield "Training step", step
        yield "Training step with the PF term", with_pf
    if "laplacian" in cases:
        for size in (10, 100, 784):
            yield f"Laplacian Gram, D={size}", fresh("cases.kernels.laplacian", size)
    if "startup" in cases:
        yield from fresh("cases.startup.cold_and_cached").items()
    if "rows" in cases:
        for rows in (100_000, 1_000_000):
            yield f"Epoch, {rows:,} rows", fresh("cases.training.epoch", rows)
            yield f"Predict, {rows:,} rows", fresh("cases.training.predict", rows)
    if "product" in cases:
        yield "Gram times vector, 30,000²", fresh("cases.kernels.tiled_product")
    if "ridge" in cases:
        yield "Ridge, 1,000,000 rows, 4,000 centers", fresh("cases.kernels.iterative_ridge")
    if "pf" in cases:
        yield "PF norm, 5,600 block rows", fresh("cases.kernels.block_pf_norm")
    if "race" in cases:
        for name in LARGE:
            if row := race(uci, name):
                yield f"To DKL's RMSE, {name}", row


def race(uci, name, seconds=30):
    """The shortest schedule that reaches the RMSE that DKL has after `seconds`."""
    try:
        goal = None if uci is None else fresh("cases.race.dkl_rmse", uci, name, seconds)
    except ModuleNotFoundError as error:
        return print(f"The race on {name} is skipped: {error}")
    if goal is None:
        return print(f"The race on {name} is skipped: it needs --uci.")
    for steps in (500, 1000, 2000, 4000, 8000, 16000):
        row = fresh("cases.race.train", uci, name, steps)
        row["note"] = f"{steps} steps: RMSE {row['rmse']:.4f}, to DKL's {goal:.4f}"
        if row["rmse"] <= goal:
            speedup = seconds / (row["seconds"] + row["compile_seconds"])
            return {**row, "peer": f"DKL, {seconds} s", "speedup": speedup}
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


if __name__ == "__main__":
    names = ["step", "laplacian", "startup", "rows", "product", "ridge", "pf", "race"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--uci")
    parser.add_argument("--cases", nargs="+", choices=names)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results" / "speed")
    options = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the peers need GPU memory too
    path = options.out.with_suffix(".json")
    path.parent.mkdir(parents=True, exist_ok=True)
    report = {"machine": fresh("timing.machine"), "cases": {}}
    report["matmul_rate"] = fresh("timing.matmul_rate")
    if options.cases and path.exists():
        earlier = json.loads(path.read_text())
        report["cases"] = earlier["cases"] if earlier["machine"] == report["machine"] else {}
    for name, row in measured(options.cases or names, options.uci):
        if "operations" in row:
            rate = row.get("matmul_rate", report["matmul_rate"])
            row["share"] = row["operations"] / row["seconds"] / rate
        print(name, row, flush=True)
        report["cases"][name] = row
        path.write_text(json.dumps(report, indent=1) + "\n")
    options.out.with_suffix(".md").write_text(table(report), encoding="utf-8")
    plot(report).savefig(options.out.with_suffix(".png"))
    print(table(report))
    wrong = [name for name, row in report["cases"].items() if not row.get("error", 0) < TOLERANCE]
    if wrong:
        raise SystemExit(f"These disagree with float64: {', '.join(wrong)}")
