import csv
from pathlib import Path

import duckdb
import numpy as np
import pytest
from test_cli import CONFIG, run, train

import deepkernel as dk
from deepkernel import datasets
from deepkernel.config.data import File

CLEAN = "size,weight,kind\n1.5,2,a\n-3,4e2,b\n5,6.25,a\n7,8,b\n"
NUMBERS = [[1.5, 2], [-3, 400], [5, 6.25], [7, 8]]
SEMICOLONS = CLEAN.replace(",", ";")


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(text, name="data.csv", encode="utf-8", **options):
    Path(name).write_bytes(text.encode(encode))
    options = {"task": "classification", "target": "kind", **options}
    return File(source="file", path=name, **options)._table()


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (CLEAN, {}),
        (CLEAN, {"name": "DATA [1].CSV"}),
        (CLEAN, {"encode": "utf-8-sig"}),
        (CLEAN, {"encode": "utf-16", "encoding": "utf-16"}),
        (CLEAN, {"features": ["SIZE", 1], "target": -1}),
        (CLEAN.replace("\n", "\r\n"), {}),
        (CLEAN.replace(",", "\t"), {"name": "data.tsv"}),
        (CLEAN.replace(",", " , "), {}),
        (CLEAN.replace("\n", ",\n"), {}),
        (CLEAN.replace("\n", "\n\n  \n"), {}),
        (CLEAN.replace("\n", "\n,,\n"), {}),
        (CLEAN.replace("size,weight,kind", "Size,WEIGHT,Kind"), {}),
        (CLEAN.replace("\n", "\r\n", 2), {}),
        ("in €\n" + CLEAN, {"encode": "cp1252", "encoding": "cp1252", "skip_rows": 1}),
        (SEMICOLONS, {}),
        (SEMICOLONS.replace(".", ","), {"decimal": ","}),
        ("My measurements\n\n" + CLEAN, {"skip_rows": 2}),
        ("size;weight;kind\n1,5;2,0;a\n-3,0;400,0;b\n5,0;6,25;a\n7,0;8,0;b\n", {"decimal": ","}),
        ("My measurements,,\n" + CLEAN, {"skip_rows": 1}),
    ],
)
def test_a_table_as_people_save_it(text, options):
    X, y, columns = read(text, **options)
    assert (X.tolist(), y.tolist()) == (NUMBERS, list("abab"))
    assert [name.lower() for name in columns] == ["size", "weight"]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CLEAN.replace("6.25", ""), {}, "row 3, column 'weight' has an empty cell"),
        (CLEAN.replace("6.25", "NaN"), {}, "row 3, column 'weight' has 'NaN'"),
        (CLEAN.replace("-3", "#N/A"), {}, "row 2, column 'size' has '#N/A'"),
        (CLEAN.replace("6.25", "heavy"), {}, "row 3, column 'weight' has 'heavy'"),
        (CLEAN.replace("6.25", "6_25"), {}, "row 3, column 'weight'"),
        (CLEAN.replace("8,b", "8,NA"), {}, "row 4, column 'kind'.*missing label"),
        (SEMICOLONS.replace(".", ","), {}, "'1,5'.*set decimal"),
        (SEMICOLONS, {"decimal": ","}, "'1.5'.*thousands"),
        ("My measurements,,\n" + CLEAN, {}, "no column 'kind'.*skip_rows"),
        (CLEAN.replace("weight", "size"), {}, "2 columns named 'size'"),
        (CLEAN.replace("size", ""), {}, "Column 1 .* has no name"),
        (CLEAN.replace("5,6.25,a", "5,a"), {}, "as many cells"),
        (CLEAN.replace("5,6.25,a", "5,6,25,a"), {}, "as many cells"),
        (CLEAN + "size,weight,kind,more\n1,2,a,3\n", {}, "as many cells"),
        ("My measurements\n" + CLEAN, {}, "skip_rows"),
        (CLEAN.partition("\n")[2], {"target": -1}, "Add a header"),
        (CLEAN, {"features": ["size", "kind"]}, "both in"),
        (CLEAN.replace("a", "é"), {"encode": "latin-1"}, "encoding"),
        (CLEAN, {"name": "data.parquet"}, "cannot be read"),
        (CLEAN.replace("2,a", '2,"a').replace("25,a", '25,a"'), {}, "row 1, has a quoted cell"),
        (CLEAN, {"features": ["size", "SIZE"]}, "a column of its own"),
        (CLEAN, {"name": "data.xlsx"}, "'.csv'"),
        ("", {}, "needs a header"),
    ],
)
def test_what_could_be_misread_is_refused_with_its_place(text, options, message):
    with pytest.raises(ValueError, match=f"(?s){message}"):
        read(text, **options)


def test_a_blank_row_in_a_single_column_is_a_missing_value():
    Path("x.csv").write_text("x\n1\n\n3\n\n")
    with pytest.raises(ValueError, match="row 2, column 'x' has an empty cell"):
        datasets.read_table(Path("x.csv")).numbers(["x"])


def test_parquet_and_npy_keep_every_digit(rng):
    values = rng.normal(size=(5, 3))
    np.save("plain.npy", values)
    np.save("named.npy", np.rec.fromarrays(values.T, names="a,b,y"))
    with duckdb.connect() as database:
        columns = dict(zip("aby", values.T.copy(), strict=True))
        database.register("arrays", {**columns, "__index_level_0__": np.arange(5)})
        database.table("arrays").write_parquet("table.parquet")
    for path, target in [("plain.npy", -1), ("named.npy", "y"), ("table.parquet", "Y")]:
        X, y, _ = File(source="file", path=path, task="regression", target=target)._table()
        np.testing.assert_array_equal(np.column_stack([X, y]), values)


def test_predict_matches_columns_by_name_and_keeps_formulas_text():
    labels = np.repeat(["=1+1", "-1", "@A1"], 20)
    rows = list(zip(range(60), 1.7e9 + np.arange(60), np.arange(60) % 2, labels, strict=True))
    Path("data.csv").write_text(
        "id,time,odd,y\n" + "".join(f"{','.join(map(str, row))}\n" for row in rows)
    )
    config = CONFIG.replace("npz", "csv").replace("dim = 1", "dim = 3")
    config = config.replace('"regression"', '"classification"\nfeatures = ["time", "odd"]')
    assert train(config).exit_code == 0
    assert dk.load("out/model.safetensors").columns == ("time", "odd")

    Path("new.tsv").write_text(
        "ODD\tnote\tTime\n0\tx\t1700000050\n1\t\t1700000005\n0\ty\t1700000030\n"
    )
    assert run("predict", "out/model.safetensors", "new.tsv", "--out", "y.csv").exit_code == 0
    written = list(csv.reader(Path("y.csv").read_text().splitlines()))
    assert written == [["prediction"], ["'@A1"], ["'=1+1"], ["-1"]]

    Path("gap.csv").write_text("time,odd\n1,0\n,\n3,1\n")
    assert "row 2" in run("predict", "out/model.safetensors", "gap.csv", "--out", "z.csv").output
    Path("short.csv").write_text("time,even\n1,2\n")
    result = run("predict", "out/model.safetensors", "short.csv", "--out", "z.csv")
    assert (result.exit_code, "no column 'odd'" in result.output) == (2, True)
    result = run("predict", "out/model.safetensors", "data.csv", "--out", "data.csv", "--overwrite")
    assert "is an input" in result.output
