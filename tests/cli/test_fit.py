import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import deepkernel as dk
from deepkernel.cli import app
from deepkernel.cli.fitting import Roles
from deepkernel.datasets import read_table


def run(command, code=0):
    result = CliRunner().invoke(app, command.split())
    assert result.exit_code == code, result.output
    return result.output


@pytest.fixture
def houses(folder, rng):
    area, town = rng.uniform(1, 3, 60).round(3), rng.choice(["Aue", "Bonn"], 60)
    price = (area + (town == "Bonn") + 0.05 * rng.normal(size=60)).round(3)
    frame = pd.DataFrame({"area": area, "town": town, "price": price, "zip": np.arange(60) % 3})
    frame["band"], frame.loc[4, "area"] = np.where(price > 2.5, "=high", "low"), np.nan
    frame.to_csv("houses.csv", index=False)
    return frame


@pytest.mark.parametrize(
    ("target", "kind"),
    [("price", "regression"), ("ZIP", "classification"), ("band", "classification")],
)
def test_the_task_follows_the_target(target, kind, houses):
    assert Roles.of(read_table(Path("houses.csv")), target, None, None, (), ()).task()[0] == kind


def test_bad_input_is_refused_before_any_fit(houses):
    houses.assign(area=houses["area"].astype(object).where(houses.index != 9, "big")).to_csv(
        "a.csv"
    )
    Path("cut.csv.gz").write_bytes(gzip.compress(Path("houses.csv").read_bytes())[:99])
    for arguments, message in {
        "a.csv --target price --out m": "line 11, data row 10, column 'area' has 'big'",
        "a.csv --target area --out m": "line 6, data row 5, column 'area' has an empty cell",
        "houses.csv --target cost --out m": "no column 'cost'",
        "houses.csv --target price --weights price --out m": "cannot also be",
        "houses.csv --target price --out houses.csv --overwrite": "is an input",
        "cut.csv.gz --target price --out m": "not a whole gzip file",
    }.items():
        assert message in run(f"fit {arguments}", 2)
    assert not Path("m").exists()


@pytest.mark.slow
def test_fit_reports_and_predict_adds_intervals_or_probabilities(houses):
    houses.to_csv("german.csv.gz", sep=";", decimal=",")
    report = run(
        "fit german.csv.gz --decimal , --target price --ignore band --categories zip --out m"
    )
    for line in (
        "is regression",
        "numbers, 1 missing",
        "categories, 3",
        "not used",
        "Held-out rmse",
    ):
        assert line in report
    run("predict m houses.csv --interval 0.8 --out prices.csv")
    expected = [dk.load("m").predict(houses), *dk.load("m").predict_interval(houses, 0.8)]
    prices = pd.read_csv("prices.csv")
    np.testing.assert_allclose(prices[["prediction", "lower", "upper"]].T, expected)
    assert np.median(abs(prices["prediction"] - houses["price"])) < 0.1
    assert "needs a classifier" in run("predict m houses.csv --probabilities --out b.csv", 2)

    run("fit houses.csv --target band --ignore price --categories zip --out c")
    run("predict c houses.csv --probabilities --out bands.csv")
    bands = pd.read_csv("bands.csv")
    np.testing.assert_allclose(bands.iloc[:, 1:], dk.load("c").predict_proba(houses))
    assert list(bands) == ["prediction", "probability_=high", "probability_low"]
    assert np.mean(bands["prediction"] == houses["band"].replace("=high", "'=high")) > 0.9
