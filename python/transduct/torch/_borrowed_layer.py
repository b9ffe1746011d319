"""Notices when a model stops using the output layer that was given to a `JointRNNTLoss`.

The loss only *borrows* that layer: it keeps a reference, and the model remains the owner. If the
model then replaces the layer, or wraps it in an adapter, the loss must raise. Otherwise it would go
on training a layer that the model does not use.

A global hook sees every assignment of a child module, which reveals a replacement. PyTorch has no
hook for a deletion, so the reference is weak, and dies with the layer. It is strong only if the
hook has never seen the layer as a child. That is so after copying or unpickling, when the loss may
be the layer's only holder.
"""

import weakref

import torch
from torch import nn

from transduct._models.recognition import unwrapped

_children: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()  # The linear layers ever assigned.
_borrowed_layers: "weakref.WeakSet[BorrowedLayer]" = weakref.WeakSet()


class BorrowedLayer:
    """A reference to an output layer. `is_replaced` is true once the model has replaced it."""

    def __init__(self, layer: nn.Module) -> None:
        self.is_replaced = False
        self._kept: nn.Module | None = layer  # The strong reference, or None if it is weak.
        if not torch.compiler.is_compiling():  # A loss made in a graph lasts for one call.
            self._reference = weakref.ref(layer)
            self._kept = None if layer in _children else layer
            _borrowed_layers.add(self)

    @property
    def layer(self) -> nn.Module | None:
        """The layer, or None if nothing else has kept it."""
        return self._reference() if self._kept is None else self._kept


def _holds(module: nn.Module | None, layer: nn.Module) -> bool:
    return module is not None and any(x is layer for x in module.modules())


def _child(parent: nn.Module, name: str) -> nn.Module | None:
    """The child of that name. `getattr` would also run a subclass's properties and forwarding."""
    try:
        found = nn.Module.__getattr__(parent, name)
    except AttributeError:
        return None
    return found if isinstance(found, nn.Module) else None


def _note_assignment(parent: nn.Module, name: str, new: nn.Module | None) -> None:
    """Update `is_replaced`. PyTorch calls this before `new` becomes the child `name`."""
    if isinstance(new, nn.Linear):
        _children.add(new)
    old = _child(parent, name) if _borrowed_layers else None
    for borrowed in _borrowed_layers:
        layer = borrowed.layer
        if layer is None or old is new:
            continue
        if new is layer:  # The layer is put back, as when an adapter is merged.
            borrowed.is_replaced = False
        elif old is layer:
            borrowed.is_replaced = unwrapped(new) is not layer
        elif _holds(old, layer):  # A wrapper or container of the layer is being replaced.
            borrowed.is_replaced = not _holds(unwrapped(new), layer)


nn.modules.module.register_module_module_registration_hook(_note_assignment)
