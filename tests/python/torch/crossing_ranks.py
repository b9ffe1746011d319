"""One of the two processes of the crossing test. Each takes one batch, and prints what passed."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

from crossed_models import BATCHES, LOSSES, assert_right, in_float64, make_model, step
from transduct.torch import joint_rnnt_loss, multiblank_loss, rnnt_loss, tdt_loss

from two_ranks import make_checks


def sharded(model, layer_is_a_unit=True, **options):
    mesh = init_device_mesh("cpu", (2,))
    if layer_is_a_unit:
        fully_shard(model.output, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def sharded_and_checkpointed(model):
    model.costs = partial(checkpoint, model.costs, use_reentrant=False)
    return sharded(model)


WRAPPERS = {
    "DistributedDataParallel": torch.nn.parallel.DistributedDataParallel,
    "FSDP2, the output layer in the root's unit": partial(sharded, layer_is_a_unit=False),
    "FSDP2, the output layer as a unit": sharded,
    "FSDP2 with checkpointing": sharded_and_checkpointed,
    "FSDP2 in bfloat16": partial(
        sharded, mp_policy=MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    ),
}


def check_pair(wrapper, loss):
    model, rank = make_model(loss), dist.get_rank()
    wanted = in_float64(model)
    mean = {name: (x + wanted[1][1][name]) / 2 for name, x in wanted[0][1].items()}
    forward = WRAPPERS[wrapper](model)
    for _ in range(2):  # A wrapper's first step is not like its later ones.
        torch.manual_seed(rank)
        costs, parts = step(model, BATCHES[rank], forward)
        whole = {n: x.full_tensor() if isinstance(x, DTensor) else x for n, x in parts.items()}
        bound = 5e-2 if "bfloat16" in wrapper else 2e-5
        assert_right((costs, whole), (wanted[rank][0], mean), bound)


def check_dtensors_are_refused():
    mesh, batch, model = init_device_mesh("cpu", (2,)), BATCHES[0], make_model("Fused")
    integers = batch.targets, batch.frames, batch.labels
    inputs = model.encoder(batch.audio), model.predictor(batch.text)
    logits = DTensor.from_local(model.logits(*inputs), mesh, [Replicate()])
    layer = sharded(make_model("Fused")).output
    split = parallelize_module(model.output, mesh, ColwiseParallel())
    for call in (
        partial(rnnt_loss, logits, *integers, blank=2),
        partial(tdt_loss, logits, *integers, blank=2, durations=[0, 1]),
        partial(multiblank_loss, logits, *integers, blank=2, big_blank_durations=[2]),
        partial(joint_rnnt_loss, *inputs, layer.weight, layer.bias, *integers, blank=2),
        partial(model.criterion, *inputs, *integers, output_layer=split),
    ):
        with pytest.raises(TypeError, match=r"is a DTensor.*JointRNNTLoss"):
            call()


if __name__ == "__main__":
    checks = {f"{w}, {loss}": partial(check_pair, w, loss) for w in WRAPPERS for loss in LOSSES}
    make_checks({**checks, "DTensor": check_dtensors_are_refused})
