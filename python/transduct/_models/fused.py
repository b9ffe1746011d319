"""Base classes for the methods that `fuse` adds to a model and to its submodules.

`fuse` changes a module's class to one that derives from an `Overrides` class and from the original
class (see `torch/_fuse/mixin.py`). So in these methods `self` is the user's module, and `super()`
leads to its original methods. Each family of models subclasses `FusedModel`.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn


@contextlib.contextmanager
def refusing() -> Iterator[None]:
    """Rewrites a TypeError from the block as "can't be fused", with the alternatives."""
    try:
        yield
    except TypeError as reason:
        raise TypeError(
            f"this model can't be fused: {reason}. In your own training step, call "
            "transduct.torch.JointRNNTLoss on the encoder's and predictor's outputs, or "
            "transduct.torch.tiled_rnnt_loss, which takes any joiner, or "
            "transduct.torch.rnnt_loss, tdt_loss or multiblank_loss on the logits"
        ) from None


class Overrides:
    """Methods that override a module's own.

    Users' pickles name each subclass, so a subclass that moves needs `keep_former_module`. `fuse`
    sets the three attributes below: importing them here would be circular.
    """

    _loss_class: Callable[..., Any]  # `JointRNNTLoss`.
    _decoder_of: Callable[..., Any]  # `Decoder.from_model`.
    _mix_in: Callable[[type["Overrides"], Any], None]  # Gives another module a class's methods.


class FrozenNorm(Overrides):
    """A norm with running statistics, which acts as in `eval()` while its parameters are frozen.

    `requires_grad_(False)` alone leaves the statistics moving, which ruins a pretrained encoder.
    """

    # A norm without parameters counts as frozen if this enclosing module is. The tuple keeps
    # PyTorch from registering that module as a child.
    _enclosing: tuple[nn.Module, ...] = ()

    def _is_frozen(self: Any) -> bool:
        # A replica of DataParallel has its parameters as plain attributes.
        replicated = [vars(self).get(name) for name in ("weight", "bias")]
        parameters = [*self.parameters(), *(x for x in replicated if x is not None)]
        parameters = parameters or [x for module in self._enclosing for x in module.parameters()]
        return len(parameters) > 0 and not any(x.requires_grad for x in parameters)

    def __call__(self: Any, *arguments: Any, **keywords: Any) -> Any:
        call = super().__call__  # type: ignore[misc]
        if not (self.training and self._is_frozen()):
            return call(*arguments, **keywords)
        self.training = False
        try:
            return call(*arguments, **keywords)
        finally:
            self.training = True

    def reset_running_stats(self) -> None:
        """Skip the reset if frozen.

        Weight averaging resets statistics to gather them anew, and a frozen norm gathers none.
        """
        if not self._is_frozen():
            super().reset_running_stats()  # type: ignore[misc]

    def reset_parameters(self) -> None:
        """Reset the statistics even if frozen, which the override above would skip."""
        super().reset_running_stats()  # type: ignore[misc]
        super().reset_parameters()  # type: ignore[misc]


class FusedModel(Overrides):
    """A whole model, which stays fused when it is copied and when a part of it is replaced."""

    @classmethod
    def check_model(cls, model: Any) -> None:
        """Raise TypeError, with the reason, unless the fused loss can stand for the model's."""
        raise NotImplementedError

    def _fuse_parts(self: Any) -> None:
        """Give the parts their overriding methods. This may run any number of times."""
        self._freeze_norms(self, ())

    def _freeze_norms(self, module: nn.Module, around: tuple[nn.Module, ...]) -> None:
        """Make each norm under `module` a `FrozenNorm`. `around` are the ancestors of `module`."""
        for child in module.children():
            if vars(child).get("track_running_stats") and hasattr(child, "weight"):
                self._mix_in(FrozenNorm, child)
                if child.weight is None:
                    owners = (
                        x for x in (module, *around) if next(x.parameters(), None) is not None
                    )
                    vars(child)["_enclosing"] = (next(owners, module),)
            self._freeze_norms(child, (module, *around))

    def train(self: Any, mode: bool = True) -> Any:
        """Also look for new norms, since one may have been replaced deep inside the model."""
        self._freeze_norms(self, ())
        return super().train(mode)  # type: ignore[misc]

    def add_module(self: Any, name: str, module: nn.Module | None) -> None:
        """`SyncBatchNorm.convert_sync_batchnorm` puts each converted part back by this call."""
        super().add_module(name, module)  # type: ignore[misc]
        self._fuse_parts()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if isinstance(value, nn.Module):
            self._fuse_parts()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        self._fuse_parts()
