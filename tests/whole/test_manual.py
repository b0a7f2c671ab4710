import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def scripts(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(scripts, PAGES)), ids=lambda page: page.name)
def test_the_code_on_each_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("page.py").write_text("\n".join(scripts(page)), encoding="utf-8")
    namespace = runpy.run_path("page.py", run_name="__main__")
    if page.name == "README.md":
        assert namespace["rmse"] < 0.1
        assert namespace["errors"][0] < namespace["errors"][1] / 4
    if page.name == "dynamics.md":
        for rates in (namespace["rates"], namespace["learned_rates"]):
            assert list(rates) == pytest.approx([4.235, 21.42, 35.74], rel=0.15)
    if page.name == "gp-variational.md":
        assert 0.92 < namespace["coverage"] < 0.98
    if page.name == "tutorial-forecast.md":
        assert namespace["rmse"] < 1.0
    if page.name == "tutorial-counts.md":
        rate = namespace["true_rate"](namespace["grid"])
        assert ((namespace["low"] < rate) & (rate < namespace["high"])).mean() > 0.85
    if page.name == "tutorial-optimization.md":
        assert namespace["y"].max() > -0.397887 - 0.05
    if page.name == "symmetry.md":
        assert namespace["error"] < 0.06  # the deep model's, on the finer grid


def test_import_is_light_and_leaves_jax_alone():
    script = """
import sys, jax
before = dict(jax.config.values)
import deepkernel
assert all(jax.config.values[name] == value for name, value in before.items())
assert not {"sklearn", "matplotlib", "pydantic", "typer"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_api_reference_is_current():
    page = runpy.run_path(str(ROOT / "docs" / "reference.py"))["page"]()
    assert page == (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
