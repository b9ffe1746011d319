"""`transduct bench`."""

import json
import math
from dataclasses import replace

import pytest

from transduct._cli.bench.measure import Contender, Host, measure
from transduct._cli.bench.shapes_file import read_shapes
from transduct._cli.bench.workloads import WORKLOADS
from transduct._cli.main import main


def test_workloads_have_the_published_sizes():
    assert (WORKLOADS["libri8"].cells, WORKLOADS["libri30"].cells) == (242_683, 692_024)


@pytest.mark.parametrize(
    "text",
    [
        "frames,labels\n12,3\n9,0\n",
        "\ufeffFrames;Labels\r\n12;3\r\n\r\n;\r\n9;0",
        'Shapes, dev set\n\nid\tU\tT\n"a"\t3\t12.0\nb\t0\t9\n',
        "frames, labels\n 12 , 3\n# short\n9,0,\n",
        "12 3\n9 0\n",
        "1.200e+01 3.000e+00\n9.000e+00 0.000e+00\n",
    ],
)
def test_shapes_file_forms(tmp_path, text):
    (tmp_path / "shapes.csv").write_text(text, encoding="utf-8")
    assert read_shapes(tmp_path / "shapes.csv") == [(12, 3), (9, 0)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("frames,labels\n12,3\n9,x\n", "line 3: labels is 'x'"),
        ("frames,labels\n1.000,3\n", "line 2: frames is '1.000'"),
        ("frames,labels\n#REF!,3\n9,1\n", "line 2: frames is '#ref!'"),
        ("frames,labels\n", "no rows"),
        ("a,b,c\n1,2,3\n", "named 'frames'"),
        ("frames,labels\n9999999,9999999\n", "lower --batch"),
    ],
)
def test_bad_shapes_file(tmp_path, capsys, text, message):
    (tmp_path / "shapes.csv").write_text(text)
    assert main(["bench", "--shapes", str(tmp_path / "shapes.csv")]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "peer"),
    [([], True), (["--no-torch", "--layout", "padded"], False), (["--dtype", "bfloat16"], False)],
)
def test_json_and_table(tmp_path, capsys, flags, peer):
    (tmp_path / "shapes.csv").write_text("frames,labels\n12,3\n9,5\n7,7\n")
    command = ["bench", "--shapes", str(tmp_path / "shapes.csv"), "--batch", "2", "--repeats", "1"]
    assert main([*command, *flags, "--json"]) == 0
    (workload,) = json.loads(capsys.readouterr().out)["workloads"]
    rows = {row["name"]: row for row in workload["results"]}
    assert workload["cells"] == 12 * 4 + 9 * 6
    assert 0 < rows["transduct"]["gradient_error"] < 4e-3
    assert ("torchaudio (padded)" in rows) == peer
    assert main([*command, *flags]) == 0
    assert "transduct, in place" in capsys.readouterr().out


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_joiner(tmp_path, capsys, dtype):
    (tmp_path / "shapes.csv").write_text("frames,labels\n40,9\n9,5\n")
    command = ["bench", "--joiner", "--shapes", str(tmp_path / "shapes.csv"), "--repeats", "9"]
    command += ["--hidden", "64", "--symbols", "30", "--dtype", dtype]
    assert main([*command, "--json"]) == 0
    flat, peaked = json.loads(capsys.readouterr().out)["workloads"]
    assert 0 < peaked["kept"] < flat["kept"] <= 1
    assert peaked["kept"] <= peaked["exact"] <= flat["exact"] == 1
    names = {row["name"] for row in flat["results"] if row["products"] >= 1}
    assert {"product (torch.mm)", "joiner + torchaudio", "pruned, transduct.k2"} <= names
    assert main([*command, "--no-peers"]) == 0
    assert "of cells kept" in capsys.readouterr().out


def test_flash_brings_its_own_joiner(monkeypatch, capsys):
    assert WORKLOADS["flash"].cells == 2_304_000
    monkeypatch.setitem(WORKLOADS, "flash", replace(WORKLOADS["flash"], shapes=((60, 17),)))
    assert main(["bench", "flash", "--repeats", "1", "--no-peers", "--json"]) == 0
    flat, peaked = json.loads(capsys.readouterr().out)["workloads"]
    assert (flat["hidden"], flat["symbols"], flat["dtype"]) == (640, 1024, "float16")
    assert peaked["exact"] < 0.5 < flat["exact"]


def test_a_step_that_goes_wrong_only_when_warm_shows_it():
    outputs = iter([0.0, 0.0, math.nan])
    contender = Contender("", lambda: next(outputs), errors=lambda output: (None, output))
    (result,) = measure([contender], 1, Host())
    assert math.isnan(result.gradient_error)
