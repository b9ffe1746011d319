"""What the operators share: their library, their schemas, and the way around the dispatcher."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from transduct import _core
from transduct._arrays.frameworks import IntegerViews

_library = torch.library.Library("transduct", "FRAGMENT")
_SCHEMA_TYPES = {int: "int", float: "float", bool: "bool", str: "str", list[int]: "int[]"}


def schema_of(*records: type) -> str:
    """The fields of some named tuples, as an operator's arguments."""
    fields = (field for record in records for field in record.__annotations__.items())
    return ", ".join(f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in fields)


def define(
    schema: str,
    run: Callable[..., Any],
    trace: Callable[..., Any],
    derivative: tuple[Callable[..., Any], Callable[..., Any]] | None = None,
    *,
    may_wait: bool = False,
) -> None:
    """Add an operator. `derivative` is the function that saves and the one that differentiates."""
    name = schema.partition("(")[0]
    unsafe = [torch.Tag.cudagraph_unsafe] if may_wait else []
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *unsafe))
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"transduct::{name}", trace, lib=_library)
    save, differentiate = derivative or (None, _refuse_second_derivative)
    torch.library.register_autograd(
        f"transduct::{name}", differentiate, setup_context=save, lib=_library
    )


def _refuse_second_derivative(*_: Any) -> NoReturn:
    raise RuntimeError("the transducer loss has no second derivative")


def are_plain(*tensors: Tensor | None) -> bool:
    """Whether they hold data, and nothing traces or intercepts their operators."""
    return (
        not torch.compiler.is_compiling()
        and not torch._C._are_functorch_transforms_active()
        and torch._C._len_torch_dispatch_stack() == 0
        and all(
            x is None or (type(x) is Tensor and torch._C._has_storage(x) and not x.is_meta)
            for x in tensors
        )
    )


def check_tensors(required: Mapping[str, Any], optional: Mapping[str, Any]) -> None:
    """Raise for what the operators can't take. The first tensor decides the device."""
    first_name, first = next(iter(required.items()))
    given = {**required, **{name: x for name, x in optional.items() if x is not None}}
    for name, tensor in given.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.is_meta and not first.is_meta:
            raise ValueError(f"{name} is on the meta device, but {first_name} is on {first.device}")
        if (
            not torch.compiler.is_compiling()
            and tensor.is_floating_point()
            and torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None
        ):
            raise RuntimeError("the transducer loss has no forward-mode derivative")


def sizes_of(targets: Tensor, windows: Tensor | None) -> list[int]:
    """All that backward needs of the integers, since the workspace has its own copy."""
    return [*targets.shape, *([] if windows is None else [windows.shape[1]])]


def stand_ins(sizes: Sequence[int]) -> IntegerViews:
    """Integers with no data, from `sizes_of`."""

    def view(*shape: int) -> _core.View:
        return _core.View("integers", (), 0, "int32", shape, [], -1)

    batch, label_slots, *window_slots = sizes
    windows = view(batch, window_slots[0], 2) if window_slots else None
    return view(batch, label_slots), view(batch), view(batch), windows


def workspace_size(terms: tuple[int, int, int, int], targets: Tensor, cells: int) -> int:
    """The plan's, for sizes that may be symbols."""
    fixed, per_utterance, per_label_slot, per_cell = terms
    size = fixed + targets.shape[0] * per_utterance + targets.numel() * per_label_slot
    return size + cells * per_cell
