"""The public interface equals the checked-in list, and the comparison notices planted breaks."""

import argparse
import ast
import shutil

import c_interface
import interface_list
import pytest
import python_interface
import torch
from update_list import ROOT, update

import transduct.torch

LISTED = interface_list.read()
LISTED_C = {name: facts for name, facts in LISTED.items() if name.startswith("c ")}


@pytest.fixture(scope="module")
def exported():
    return c_interface.exported_symbols(c_interface.find_library(ROOT))


@pytest.fixture(scope="module")
def actual(exported):
    return c_interface.describe(ROOT / "include", exported) | python_interface.describe(LISTED)


def test_nothing_listed_is_removed_or_changed(actual):
    breaks = interface_list.breaks(LISTED, actual)
    assert not breaks, "\n".join(breaks)


def test_everything_public_is_listed(actual):
    names = sorted(interface_list.unlisted(LISTED, actual))
    assert not names, "\n".join([f"Run `{interface_list.UPDATE_COMMAND}` to list:", *names])


def test_the_joint_module_takes_every_listed_option():
    """A signature with `**options` does not show which keywords the constructor accepts."""
    prefix = "python transduct.torch.JointRNNTLoss("
    options = {
        name.removeprefix(prefix)[:-1]: ast.literal_eval(facts[-1].removeprefix("default "))
        for name, facts in LISTED.items()
        if name.startswith(prefix) and facts[0] == "keyword" and len(facts) > 1
    }
    assert "delay_penalty" in options
    layer = torch.nn.Linear(4, 3)
    lengths = torch.tensor([2]), torch.tensor([1])
    inputs = torch.ones(1, 2, 4), torch.ones(1, 2, 4), torch.tensor([[1]]), *lengths
    given = transduct.torch.JointRNNTLoss(layer, blank=0, **options)
    assert given(*inputs) == transduct.torch.JointRNNTLoss(layer, blank=0)(*inputs)


@pytest.mark.parametrize(
    ("changed", "is_break"),
    [
        (lambda x, y=1, *, b=3, a=2: 0, False),
        (lambda x=0, y=1, z=0, *, a=2, b=3, c=4: 0, False),
        (lambda x, y=1, *, a=2: 0, True),
        (lambda x, y=2, *, a=2, b=3: 0, True),
        (lambda x, y, *, a=2, b=3: 0, True),
        (lambda z, y=1, *, a=2, b=3: 0, True),
        (lambda x, z=0, y=1, *, a=2, b=3: 0, True),
        (lambda x, *, y=1, a=2, b=3: 0, True),
        (lambda x, /, y=1, *, a=2, b=3: 0, True),
        (lambda x, y=1, *, a=2, b=3, c: 0, True),
        (lambda x, y=1, **options: 0, True),
    ],
)
def test_planted_signatures(changed, is_break):
    before = python_interface.describe_function("f", lambda x, y=1, *, a=2, b=3: 0)
    after = python_interface.describe_function("f", changed)
    assert bool(interface_list.breaks(before, after)) == is_break


@pytest.mark.parametrize(
    ("changed", "is_break"),
    [
        ("(Tensor x, int n, float y=0.5) -> Tensor", False),
        ("(Tensor x, int n, float y) -> Tensor", True),
        ("(Tensor x, float y=0.5, int n=0) -> Tensor", True),
        ("(Tensor x, float n) -> Tensor", True),
        ("(Tensor(a!) x, int n) -> Tensor", True),
        ("(Tensor x, int n) -> (Tensor, Tensor)", True),
    ],
)
def test_planted_schemas(changed, is_break):
    before, after = (
        python_interface.describe_operator(torch._C.parse_schema(f"planted::f{schema}"))
        for schema in ("(Tensor x, int n) -> Tensor", changed)
    )
    assert bool(interface_list.breaks(before, after)) == is_break


@pytest.mark.parametrize(
    ("flag", "choices", "is_break"),
    [("--mode", "abc", False), ("--mode", "a", True), ("--kind", "ab", True)],
)
def test_planted_flags(flag, choices, is_break):
    def describe(flag, choices):
        parser = argparse.ArgumentParser()
        parser.add_subparsers().add_parser("run").add_argument(flag, choices=list(choices))
        return python_interface.describe_commands(parser)

    breaks = interface_list.breaks(describe("--mode", "ab"), describe(flag, choices))
    assert bool(breaks) == is_break


@pytest.mark.parametrize(
    ("old", "new", "broken"),
    [
        ("} transduct_rnnt_options;", "double added; } transduct_rnnt_options;", None),
        ("int32_t dest_rank", "int32_t renamed", None),
        ("double clamp;", "double added; double clamp;", "transduct_rnnt_options(clamp)"),
        ("double clamp;", "int64_t clamp;", "transduct_rnnt_options(clamp)"),
        ("} transduct_layout;", "int64_t added; } transduct_layout;", "transduct_layout(added)"),
        ("transduct_action action;", "transduct_action action, added;", "transduct_record(added)"),
        ("TRANSDUCT_CUDA = 1", "TRANSDUCT_CUDA = 2", "TRANSDUCT_CUDA"),
        ("int32_t dest_rank", "int64_t dest_rank", "transduct_send"),
    ],
)
def test_planted_headers(tmp_path, exported, old, new, broken):
    include = shutil.copytree(ROOT / "include", tmp_path / "include")
    headers = [path for path in include.rglob("*.h") if old in path.read_text()]
    assert headers
    for path in headers:
        path.write_text(path.read_text().replace(old, new))
    breaks = interface_list.breaks(LISTED_C, c_interface.describe(include, exported))
    if broken:
        assert any(broken in message for message in breaks)
    else:
        assert not breaks


def test_a_function_that_is_no_longer_exported(exported):
    actual = c_interface.describe(ROOT / "include", exported - {"transduct_send"})
    assert any("transduct_send was" in x for x in interface_list.breaks(LISTED_C, actual))


@pytest.mark.parametrize(("offset", "is_break"), [(12, True), (16, False)])
def test_a_new_field_stays_out_of_the_padding(offset, is_break):
    before = {"c struct s": ["grows at the end"], "c struct s(last)": ["offset 8", "size 4"]}
    after = before | {"c struct s(added)": [f"offset {offset}", "size 4"]}
    assert bool(interface_list.breaks(before, after)) == is_break


def test_a_name_that_pickle_cannot_find():
    listed = {"pickle transduct._absent.trim": ["loads transduct.trim"]}
    actual = python_interface.describe_pickles({"transduct.trim": transduct.trim}, listed)
    assert interface_list.breaks(listed, actual) == ["pickle transduct._absent.trim is gone"]


def test_the_update_only_adds(tmp_path):
    path, listed = tmp_path / "list.txt", {"a": ["value 1"]}
    grown = listed | {"b": ["value 2", "exported"]}
    assert interface_list.unlisted(listed, grown) == ["b"]
    update(path, listed, grown)
    for broken in (listed, grown | {"a": ["value 3"]}):
        with pytest.raises(SystemExit, match="compatibility is broken"):
            update(path, grown, broken)
    assert interface_list.read(path) == grown
