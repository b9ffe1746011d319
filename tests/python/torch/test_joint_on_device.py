"""The fused step at sizes that take several of a GPU's tiles, on inputs like a trained model's."""

import pytest

from transduct._cli.bench.joint_contenders import JointInputs, checker
from transduct._cli.bench.precision import JOINT_ERRORS
from transduct._cli.bench.torch_contenders import captured
from transduct._cli.bench.workloads import Workload
from variant_reference import same_bits

pytestmark = pytest.mark.usefixtures("shortlists_at_any_size")

# One utterance has more labels than a tile has symbols, and one has none. H and V are odd.
SHAPES = (300, 140), (61, 0), (170, 33)
SYMBOLS, HIDDEN = 531, 521
# The CPU has its own tests of all this, so it runs them only when `make gpu-check` rehearses.
on_gpu = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])


def make_inputs(device, dtype, trained, shapes=SHAPES, activation="tanh"):
    workload = Workload("", shapes, SYMBOLS, activation)
    return JointInputs(workload, HIDDEN, trained, dtype, device)


def assert_right(inputs, dtype, output):
    errors = checker(inputs, whole=True)(output)
    assert all(error <= most for error, most in zip(errors, JOINT_ERRORS[dtype], strict=True))


@on_gpu
@pytest.mark.parametrize("trained", [True, False])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_several_tiles(device, dtype, trained):
    inputs = make_inputs(device, dtype, trained)
    step = inputs.fused().step
    output = step()
    assert_right(inputs, dtype, output)
    assert same_bits(output, step())
    assert (inputs.shares()["exact"] < 0.5) == trained


@on_gpu
@pytest.mark.parametrize("options", [{"validate": False}, {"tolerance": 0}], ids=str)
def test_with_no_validation_or_no_shortlist(device, options):
    inputs = make_inputs(device, "bfloat16", True, activation="relu")
    inputs.options |= options
    assert_right(inputs, "bfloat16", inputs.fused().step())
    assert (inputs.shares()["exact"] < 0.5) == ("validate" in options)


@pytest.mark.gpu
def test_a_graph_replays_as_the_eager_step_runs():
    inputs = make_inputs("cuda", "bfloat16", False)
    graph = captured("", inputs.fused())
    for trained, shapes in (True, SHAPES[::-1]), (False, SHAPES[::-1]), (True, SHAPES):
        other = make_inputs("cuda", "bfloat16", trained, shapes)
        pairs = zip(inputs.floats + inputs.integers, other.floats + other.integers, strict=True)
        for target, source in pairs:
            target.copy_(source)
        graph.reset()
        output = graph.step()
        assert_right(other, "bfloat16", output)
        assert same_bits(output, other.fused().step())
