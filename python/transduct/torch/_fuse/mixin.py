"""Overrides methods of an existing module, by changing its class to a generated subclass.

The subclass derives from a class of overriding methods and from the module's own class. Simpler
ways fail: a function stored on the instance would stay bound to the original in DataParallel's
replicas, and peft calls `forward` without running hooks. The subclass takes the `__name__` and
`__module__` of the original class, because `save_pretrained` and NeMo's `save_to` write those to
their files.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from transduct._decode.decoder import Decoder
from transduct._models.recognition import is_replaced
from transduct.torch._joint import JointRNNTLoss


def _reduce(module: Any, protocol: Any) -> Any:
    """The subclass's `__reduce_ex__`. By name alone, pickle would find the original class."""
    overrides, base = module.__class__.__bases__
    return (_new_instance, (overrides, base), *base.__reduce_ex__(module, protocol)[2:])


def _forward_with_signature(overrides: Any, base: Any) -> Callable[..., Any]:
    """The overriding `forward`, with the signature that Trainer, `generate` and exporters read.

    This is not `functools.wraps`, since Accelerate would unwrap it down to the base's `forward`.
    """

    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        return overrides.forward(self, *arguments, **keywords)

    vars(forward)["__signature__"] = inspect.signature(base.forward)
    return forward


@functools.cache
def _subclass(overrides: type, base: type) -> type:
    members = {
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "__reduce_ex__": _reduce,
        "_loss_class": JointRNNTLoss,
        "_decoder_of": staticmethod(Decoder.from_model),
        "_mix_in": staticmethod(mix_in),
    }
    if hasattr(overrides, "forward"):
        members["forward"] = _forward_with_signature(overrides, base)
    return type(base.__name__, (overrides, base), members)


def _new_instance(overrides: type, base: type) -> Any:
    """Users' pickles name this function, so it must stay where it is."""
    return object.__new__(_subclass(overrides, base))


def mix_in(overrides: type, module: Any) -> None:
    """Give `module` the methods of `overrides`, unless it has them."""
    if isinstance(module, overrides):
        return
    base: Any = type(module)
    has_forward = hasattr(overrides, "forward")
    if has_forward and is_replaced(module, "forward"):
        raise TypeError(
            f"the forward of this {base.__name__} has been replaced, as Accelerator.prepare does "
            "for mixed precision. Call fuse before that"
        )
    module.__class__ = _subclass(overrides, base)
    # Accelerate's offloading keeps the old bound `forward` in `_old_forward`, and may later put it
    # back as an instance attribute. Either would bypass the subclass's `forward`.
    if has_forward and "_old_forward" in vars(module):
        module._old_forward = type(module).forward.__get__(module)
    elif has_forward:
        vars(module).pop("forward", None)
