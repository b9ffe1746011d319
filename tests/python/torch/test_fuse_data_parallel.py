"""`fuse` and the fused loss under DistributedDataParallel and FSDP, in a group of one rank."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch.distributed.fsdp import fully_shard

from same_step import assert_same_step, loss_and_gradients
from tiny_parakeet import tiny_batch, tiny_model
from transduct.torch import JointRNNTLoss, fuse


def step(model):
    return model(**tiny_batch()).loss


@pytest.fixture
def process_group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def halve(state, bucket):
    """Stands for a second rank: only a gradient that DDP reduces is halved."""
    future = torch.futures.Future()
    future.set_result(bucket.buffer() / 2)
    return future


def test_distributed_data_parallel(process_group):
    models = [torch.nn.parallel.DistributedDataParallel(tiny_model()) for _ in range(2)]
    for model in models:
        model.register_comm_hook(None, halve)
    assert fuse(models[0]) is models[0]
    for _ in range(2):  # DDP reports an unused parameter at the second step.
        assert_same_step(*models, step)
    assert models[0](**tiny_batch()).logits is None


def test_training_past_the_wrapper_is_refused(process_group):
    wrapper = torch.nn.parallel.DistributedDataParallel(fuse(tiny_model()))
    for _ in range(2):
        unaveraged = step(wrapper.module)
        torch.autograd.grad(unaveraged, wrapper.module.decoder.embedding.weight, retain_graph=True)
        with pytest.raises(RuntimeError, match="would not be averaged"):
            unaveraged.backward()
        with wrapper.no_sync():
            local = step(wrapper.module)
        local.backward()
        step(wrapper).backward()
        with pytest.raises(RuntimeError, match="would not be averaged"):
            step(wrapper.module).backward()
        with torch.no_grad():
            step(wrapper)


@pytest.mark.parametrize("weight", ["computed", "frozen"])
def test_a_layer_past_the_wrapper_is_refused_whatever_its_weight(weight, process_group):
    layer = torch.nn.Linear(4, 3)
    if weight == "computed":
        torch.nn.utils.parametrizations.weight_norm(layer)
    else:
        layer.weight.requires_grad_(False)
    wrapper, one = torch.nn.parallel.DistributedDataParallel(layer), torch.tensor([1])
    hidden = torch.ones(1, 2, 4)
    with pytest.raises(RuntimeError, match="would not be averaged"):
        JointRNNTLoss(wrapper.module, blank=0)(hidden, hidden, one[None], one, one).backward()


def test_a_wrapper_that_is_older_than_our_import_is_seen():
    program = """if True:
        import torch, torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        wrapper = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 3))
        from transduct.torch import JointRNNTLoss
        hidden, one = torch.ones(1, 2, 4), torch.tensor([1])
        JointRNNTLoss(wrapper.module, blank=0)(hidden, hidden, one[None], one, one).backward()
    """
    run = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=False
    )
    assert "would not be averaged" in run.stderr


def test_a_loss_after_the_wrappers_forward_is_averaged(process_group):
    model = torch.nn.Linear(4, 4)
    model.output = torch.nn.Linear(4, 3)
    wrapper, one = torch.nn.parallel.DistributedDataParallel(model), torch.tensor([1])
    wrapper.register_comm_hook(None, halve)
    gradients = []
    for module in wrapper, copy.deepcopy(model):
        inner = getattr(module, "module", module)
        hidden = module(torch.ones(1, 2, 4))
        JointRNNTLoss(inner.output, blank=0)(hidden, hidden, one[None], one, one).backward()
        gradients.append(inner.output.weight.grad)
    torch.testing.assert_close(2 * gradients[0], gradients[1])
    criterion, integers = JointRNNTLoss(model.output, blank=0), (one[None], one, one)
    for _ in range(2):
        hidden = wrapper(torch.ones(1, 2, 4))
        (criterion(hidden, hidden, *integers) + criterion(hidden, -hidden, *integers)).backward()
        with pytest.raises(RuntimeError, match="would not be averaged"):
            criterion(hidden.detach(), hidden.detach(), *integers).backward()
    assert b"transduct" not in pickle.dumps(wrapper)


class LayerWithLoss(torch.nn.Linear):
    """Can compute its loss in `forward`, under a reentrant checkpoint."""

    def loss(self, hidden):
        one = torch.tensor([1])
        return JointRNNTLoss(self.output, blank=0)(hidden, hidden, one[None], one, one)

    def forward(self, has_loss):
        hidden = super().forward(torch.ones(1, 2, 4))
        if has_loss and hidden.requires_grad:
            return torch.utils.checkpoint.checkpoint(self.loss, hidden, use_reentrant=True)
        return hidden


def test_a_forward_that_averages_nothing_causes_no_refusal(process_group):
    model = LayerWithLoss(4, 4)
    model.output = torch.nn.Linear(4, 3)
    wrapper = torch.nn.parallel.DistributedDataParallel(model)
    with wrapper.no_sync():
        local = wrapper(True)
    local.backward()
    for forward in lambda: wrapper(True), lambda: model.loss(wrapper(False)):
        loss = forward()
        with torch.no_grad():
            wrapper(False)
        loss.backward()
    with pytest.raises(RuntimeError, match="would not be averaged"):
        model(True).backward()


@pytest.mark.parametrize("name", ["joint", "joint.head"])
def test_a_distributed_part_of_the_joiner_is_refused(name, process_group):
    model = tiny_model()
    model.set_submodule(name, torch.nn.parallel.DistributedDataParallel(model.get_submodule(name)))
    with pytest.raises(TypeError, match="would not average"):
        fuse(model)


def test_fsdp(process_group):
    model, plain = fuse(tiny_model()), tiny_model()
    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (1,))
    for module in (model.joint.head, model):
        fully_shard(module, mesh=mesh)
    (_, gradients), (_, wanted) = (loss_and_gradients(x, step) for x in (model, plain))
    whole = {name: x.full_tensor() for name, x in gradients.items()}
    torch.testing.assert_close(whole, wanted, rtol=1e-3, atol=1e-5)
