"""Lets autograd record each call of the joiner without holding that call's activations.

`tiled_rnnt_loss` calls the joiner once for each tile of cells, under ordinary autograd. So
gradients reach whatever the joiner used, its hooks see them, and a parameter gets one gradient for
the whole batch. As in checkpointing, `DroppedTensors` discards the tensors that a call saves, and a
second call restores them when backward reaches the tile. `Float32Sums` keeps the sum of the tiles'
gradients accurate in 16 bits.
"""

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from transduct._torch_internals import next_node_number, node_number

Edge = tuple[Any, int]  # A node, and which of its forward's outputs the gradient is for.


def nodes_since(tensor: Tensor, first_node: int) -> Iterator[Any]:
    """The autograd nodes that lead to `tensor`, and whose number is `first_node` or later.

    Autograd numbers a thread's nodes in the order of their making. A leaf's node has a number above
    all others, so the range's upper bound leaves it out.
    """
    numbers, waiting, seen = range(first_node, next_node_number()), [tensor.grad_fn], set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and node_number(node) in numbers:
            seen.add(node)
            waiting += [x for x, _ in node.next_functions]
            yield node


class _Slot:
    """What an autograd node holds in place of a saved tensor. The node frees it after backward."""

    tensor: Tensor | None = None

    def take(self) -> Tensor:
        if self.tensor is None:
            raise RuntimeError(
                "a tensor from inside the joiner has been differentiated, but only the loss that "
                "tiled_rnnt_loss returns can be. Call the joiner yourself for any other loss"
            )
        return self.tensor


class DroppedTensors:
    """The tensors that one call of the joiner saves for backward: dropped, and later remade."""

    def __init__(self) -> None:
        self._kinds: list[tuple[torch.Size, torch.dtype]] = []
        self._slots: list[weakref.ref[_Slot]] = []

    def dropping(self) -> saved_tensors_hooks:
        """A `with` block in which autograd saves an empty `_Slot` in place of each tensor."""

        def drop(tensor: Tensor) -> _Slot:
            slot = _Slot()
            self._kinds.append((tensor.shape, tensor.dtype))
            self._slots.append(weakref.ref(slot))
            return slot

        return saved_tensors_hooks(drop, _Slot.take)

    def remake(self, call: Callable[[], Tensor]) -> Tensor | None:
        """Repeat the call and fill the slots.

        Returns its result, or None unless it saved tensors of the same shapes and dtypes as the
        first call did, in the same order.
        """
        saved: list[Tensor] = []

        def keep(tensor: Tensor) -> Tensor:
            saved.append(tensor.detach())
            return saved[-1]

        with torch.enable_grad(), saved_tensors_hooks(keep, lambda tensor: tensor):
            result = call().detach()
        if [(x.shape, x.dtype) for x in saved] != self._kinds:
            return None
        self._fill(saved)
        return result

    def release(self) -> None:
        """Empty the slots again, which `retain_graph` would leave filled."""
        self._fill([None] * len(self._slots))

    def _fill(self, tensors: Sequence[Tensor | None]) -> None:
        for reference, tensor in zip(self._slots, tensors, strict=True):
            if (slot := reference()) is not None:
                slot.tensor = tensor


class Float32Sums:
    """Adds up in float32 the 16-bit gradients that the tiles send to one tensor, such as a weight.

    Autograd would add them in 16 bits, and after a few hundred tiles would round most of each away.
    Here hooks hold back every tile's gradient, and the last tile sends the whole sum. So each
    backward pass must run the nodes of every tile.
    """

    def __init__(self) -> None:
        # For each edge out of the calls: how many gradients it is due, and how many have come.
        self._senders: Counter[Edge] = Counter()
        self._arrived: Counter[Edge] = Counter()
        self._sums: dict[Edge, Tensor] = {}

    def watch(self, logits: Tensor, first_node: int) -> None:
        """Hook the gradients that leave one call, whose nodes are numbered from `first_node`."""
        nodes = set(nodes_since(logits, first_node))
        for node in nodes:
            # An edge that stays within the call, or leads nowhere, is None.
            edges = [x if x[0] and x[0] not in nodes else None for x in node.next_functions]
            if any(edges):
                self._senders.update(filter(None, edges))
                node.register_hook(functools.partial(self._divert, edges))

    def restart(self) -> None:
        """Clear the sums at the start of a backward pass."""
        self._arrived.clear()
        self._sums.clear()

    def _divert(
        self, edges: list[Edge | None], gradients: tuple[Tensor | None, ...], _: Any
    ) -> tuple[Tensor | None, ...]:
        pairs = zip(edges, gradients, strict=True)
        return tuple(x if edge is None else self._add(edge, x) for edge, x in pairs)

    def _add(self, edge: Edge, gradient: Tensor | None) -> Tensor | None:
        """Returns what to send along `edge`: None while the sum is held back."""
        self._arrived[edge] += 1
        if gradient is None and edge in self._sums:
            raise RuntimeError("the joiner gives a 16-bit tensor a gradient from only some calls")
        if gradient is None or gradient.element_size() != 2 or self._senders[edge] == 1:
            return gradient
        total = self._sums.pop(edge).add_(gradient) if edge in self._sums else gradient.float()
        if self._arrived[edge] == self._senders[edge]:
            return total.to(gradient.dtype)
        self._sums[edge] = total
        return None
