"""Train with the fused loss under FSDP2: torchrun --standalone --nproc-per-node 2 train_fsdp.py"""

import contextlib
import io
import os
import sys
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from toy.data import Batch
from toy.training import Experiment, make_parser
from train import FusedTransducer


def loss_over_ranks(model: FusedTransducer, batch: Batch) -> Tensor:
    """Each rank takes a part of the batch, which may be empty. All get the whole batch's loss."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    own = model(Batch(*(tensor[rank::ranks].contiguous() for tensor in batch)))
    total = own.detach().clone()
    dist.all_reduce(total)
    # The second term is 0, and carries the gradient. FSDP divides that by the number of ranks.
    return total + ranks * (own - own.detach())


def main() -> None:
    parser = make_parser(__doc__)
    experiment = Experiment(parser)
    device, symbols = experiment.flags.device, len(experiment.alphabet)
    if not dist.is_torchelastic_launched() or device not in ("cpu", "cuda"):
        parser.error("start this with torchrun, and with --device cpu or cuda")
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")

    model = FusedTransducer(symbols).to(device)
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    # The fused loss runs as the output layer's forward, so that layer may be a unit of its own.
    for unit in (*model.layers, model.output, model):
        fully_shard(unit, mesh=mesh)
    is_first = dist.get_rank() == 0
    with contextlib.redirect_stdout(sys.stdout if is_first else io.StringIO()):
        experiment.fit(model, partial(loss_over_ranks, model))

    weights = {name: shard.full_tensor() for name, shard in model.state_dict().items()}
    dist.barrier()  # Gloo's threads abort a process that exits right after a collective.
    dist.destroy_process_group()
    if is_first:
        whole = FusedTransducer(symbols)
        whole.load_state_dict(weights, assign=True)
        experiment.report(whole)


if __name__ == "__main__":
    main()
