"""Each loss inside each wrapper, against eager float64. docs/training.md lists the wrappers."""

import pytest
import torch
from torch.nn.utils.parametrizations import weight_norm

from crossed_models import BATCHES, LOSSES, assert_right, in_float64, make_model
from crossed_wrappers import WRAPPERS

import crossing_ranks
from two_ranks import assert_passed, run_two_ranks

# A refusal names the loss, the wrapper and the way out.
REFUSALS = {
    "Forward mode": "transducer loss has no forward-mode derivative.*use backward",
    "A second derivative": "transducer loss has no second derivative.*finite differences",
}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_in_one_process(wrapper, loss):
    model = make_model(loss)
    if wrapper in REFUSALS:
        with pytest.raises(RuntimeError, match=REFUSALS[wrapper]):
            WRAPPERS[wrapper](model)(BATCHES[0])
        return
    if wrapper == "Parametrised weights":
        weight_norm(model.output)
    wanted, run = in_float64(model), WRAPPERS[wrapper](model)
    for seed, batch in enumerate(BATCHES):
        torch.manual_seed(seed)
        assert_right(run(batch), wanted[seed], 5e-3 if "float16" in wrapper else 2e-5)


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """Of the two ranks of one job, which makes all the checks."""
    return run_two_ranks(crossing_ranks.__file__, tmp_path_factory.mktemp("job"))


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("wrapper", crossing_ranks.WRAPPERS)
def test_on_two_ranks(outputs, wrapper, loss):
    assert_passed(f"{wrapper}, {loss}", outputs)


def test_dtensors_are_refused_by_name(outputs):
    assert_passed("DTensor", outputs)
