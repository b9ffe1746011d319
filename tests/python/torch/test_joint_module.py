"""The output layers that `JointRNNTLoss` may be given."""

import pytest
import torch
from torch.nn.utils import prune

from transduct.torch import JointRNNTLoss, rnnt_loss

INTEGERS = torch.tensor([[1, 2]]), torch.tensor([4]), torch.tensor([2])


def test_weight_that_a_hook_makes_is_fresh_at_each_step():
    torch.manual_seed(0)
    layer = prune.random_unstructured(torch.nn.Linear(6, 5), "weight", 0.5)
    module = JointRNNTLoss(layer, blank=0)
    encoded, predicted = torch.randn(1, 4, 6), torch.randn(1, 3, 6)
    for _ in range(2):
        layer.weight_orig.data *= 3
        fused = module(encoded, predicted, *INTEGERS)
        unfused = rnnt_loss(layer((encoded[:, :, None] + predicted[:, None]).tanh()), *INTEGERS, 0)
        torch.testing.assert_close(fused, unfused)
        gradients = (torch.autograd.grad(loss, layer.weight_orig) for loss in (fused, unfused))
        torch.testing.assert_close(*gradients)


def test_layer_with_its_own_forward_is_refused():
    class Scaled(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    with pytest.raises(TypeError, match=r"Scaled has another forward.*joint_rnnt_loss"):
        JointRNNTLoss(Scaled(6, 5), blank=0)


def test_durations_may_be_an_iterator():
    module = JointRNNTLoss(torch.nn.Linear(6, 7), blank=0, durations=iter([0, 1]))
    inputs = torch.ones(1, 4, 6), torch.ones(1, 3, 6), *INTEGERS
    assert module(*inputs) == module(*inputs) < torch.inf
