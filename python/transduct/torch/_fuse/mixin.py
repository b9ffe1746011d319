"""Overrides methods of an existing module, by moving it to a subclass of its class.

A function stored on the instance would stay bound to the original in DataParallel's replicas, and
peft calls `forward` without running hooks. The subclass has its base's name and module, which
`save_pretrained` and NeMo's `save_to` write to their files.
"""

import functools
from typing import Any


class Mixin:
    """The base of the classes that hold the overriding methods."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle would look the subclass up by name, and find its base."""
        state = super().__reduce_ex__(protocol)[2:]
        return (_new_instance, type(self).__bases__, *state)


@functools.cache
def _subclass(mixin: type, base: type) -> type:
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    return type(base.__name__, (mixin, base), {**names, "__doc__": base.__doc__})


def _new_instance(mixin: type, base: type) -> Any:
    """Users' pickles name this function and the mixins, so they must stay where they are."""
    return object.__new__(_subclass(mixin, base))


def mix_in(mixin: type, module: Any) -> None:
    """Give `module` the methods of `mixin`, unless it has them."""
    if isinstance(module, mixin):
        return
    base: Any = type(module)
    # Accelerate's offloading keeps the bound `forward` in `_old_forward`, and may later put it
    # back as an attribute. Either would bypass the mixin's.
    kept = "_old_forward" if "_old_forward" in vars(module) else "forward"
    is_bypassed = hasattr(mixin, "forward") and kept in vars(module)
    if is_bypassed and getattr(vars(module)[kept], "__func__", None) is not base.forward:
        raise TypeError(
            f"the forward of this {base.__name__} has been replaced, as Accelerator.prepare does "
            "for mixed precision. Call fuse before that"
        )
    module.__class__ = _subclass(mixin, base)
    if is_bypassed:
        delattr(module, kept)
        if kept == "_old_forward":
            module._old_forward = type(module).forward.__get__(module)
