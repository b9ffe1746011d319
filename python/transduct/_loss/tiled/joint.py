"""The fused loss on a device that our kernels don't support, without autograd.

`TiledJoint` connects two halves. `JointLattice` runs on the host, asks for cells and sums the
lattices. `JoinerTiles` computes those cells' logits on the device, with PyTorch's operators.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from transduct._arrays.route import is_autocasting
from transduct._loss.keywords import Options
from transduct._loss.tiled.arguments import layout_of, on_host
from transduct._loss.tiled.joint_lattice import JointLattice
from transduct._loss.tiled.joint_tiles import JoinerTiles

Inputs = Mapping[str, Tensor | None]  # The four float inputs, by name. Only `bias` may be None.


class TiledJoint:
    """The checked plan of a call. It keeps none of the float inputs, so each method takes them.

    `integers` are `targets`, the two lengths and `windows`, by name, and `seed` chooses dropout's
    mask.
    """

    def __init__(
        self, options: Options, inputs: Inputs, integers: Mapping[str, Any], seed: int
    ) -> None:
        given = {name: x for name, x in inputs.items() if x is not None}
        self._options, self._seed, self._device = options, seed, given["encoder_out"].device
        for name, x in given.items():
            if x.device != self._device:
                raise ValueError(f"{name} is on {x.device}, but encoder_out is on {self._device}")
        self.lattice = JointLattice(
            options,
            {name: layout_of(x, name) for name, x in given.items()},
            [on_host(x, name, self._device) for name, x in integers.items()],
            takes_shortlists=True,  # `JoinerTiles` can compute a few symbols' logits alone.
        )

    def forward(self, inputs: Inputs, for_backward: bool) -> Tensor:
        """The `[B]` costs. With `for_backward`, `gradients` may be called afterwards."""
        with self._tiles(inputs) as tiles:
            return self.lattice.forward(tiles.reduce, for_backward).to(self._device)

    def gradients(
        self, inputs: Inputs, upstream: Tensor, wanted: Collection[str]
    ) -> dict[str, Tensor]:
        """The gradients of the `wanted` inputs. `upstream` is the `[B]` gradient of the costs."""
        with self._tiles(inputs) as tiles:
            return tiles.gradients(self.lattice.kept(), upstream, wanted)

    def align(self, inputs: Inputs, **outputs: Tensor) -> tuple[Tensor, ...]:
        """Fill the host tensors `outputs`, which are named as in C++'s `LatticeOutputs`.

        Returns their copies on the device, followed by the costs.
        """
        with self._tiles(inputs) as tiles:
            costs = self.lattice.align(tiles.reduce, **outputs)
        return tuple(x.to(self._device) for x in (*outputs.values(), costs))

    @contextmanager
    def _tiles(self, inputs: Inputs) -> Iterator[JoinerTiles]:
        """The device's half. Autocast is off, since `product_dtype` has its dtype already."""
        kind, has_autocast = self._device.type, is_autocasting(self._device)
        with (
            torch.no_grad(),
            torch.autocast(kind, enabled=False) if has_autocast else nullcontext(),
        ):
            yield JoinerTiles(self._options, inputs, self.lattice, self._seed)


def _as_tensor(array: Any, name: str) -> Tensor | None:
    if isinstance(array, Tensor) or (name == "bias" and array is None):
        return array
    if not (hasattr(array, "__dlpack__") or isinstance(array, list | tuple)):
        raise TypeError(f"{name} must be an array, not {type(array).__name__}")
    return torch.asarray(array, copy=True)


def loss_and_gradients(
    options: Options, inputs: Mapping[str, Any], integers: Mapping[str, Any], seed: int
) -> tuple[Tensor, dict[str, Tensor]]:
    """What `transduct.joint_rnnt_loss` returns, with the gradients by name."""
    tensors = {name: _as_tensor(x, name) for name, x in inputs.items()}
    joint = TiledJoint(options, tensors, integers, seed)
    costs = joint.forward(tensors, for_backward=True)
    wanted = [name for name, x in tensors.items() if x is not None]
    return costs, joint.gradients(tensors, torch.ones_like(costs), wanted)
