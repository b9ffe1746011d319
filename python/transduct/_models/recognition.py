"""Recognises other libraries' classes and wrappers, and detects methods that a user has changed.

A class is known by its package and name, so its library need not be imported. The fused loss and
the decoder reimplement a model's methods, which is right only while those are the library's own.
"""

import inspect
from typing import Any

from transduct._models.fused import Overrides
from transduct._torch_internals import compiled_module


def class_name(cls: type) -> str:
    """The top package and the name, such as `torch.Linear`."""
    return f"{cls.__module__.partition('.')[0]}.{cls.__name__}"


def is_a(value: Any, name: str) -> bool:
    """`isinstance`, for a class given by its `class_name`."""
    return any(class_name(cls) == name for cls in type(value).__mro__)


def unwrapped(module: Any) -> Any:
    """The module inside any wrappers of peft, `torch.compile` or data parallelism."""
    if is_a(module, "peft.PeftModel"):
        return unwrapped(module.get_base_model())
    if is_a(module, "peft.ModulesToSaveWrapper"):
        copies = [name for name in module.active_adapters if name in module.modules_to_save]
        if module.disable_adapters or not copies:
            return module.original_module
        return module.modules_to_save[copies[0]]
    if is_a(module, "torch.OptimizedModule"):
        return unwrapped(compiled_module(module))
    if is_a(module, "torch.DistributedDataParallel") or is_a(module, "torch.DataParallel"):
        return unwrapped(module.module)
    return module


def wrappers_of(module: Any) -> list[Any]:
    """The modules that `unwrapped` takes off."""
    inner = unwrapped(module)
    if inner is module:
        return []
    return [x for x in module.modules() if x is not inner and inner in x.modules()]


def is_replaced(module: Any, method: str) -> bool:
    """Whether the instance has a function of its own in place of its class's method."""
    # Accelerate's offloading wraps `forward`, and keeps what it wraps in `_old_forward`.
    is_offloaded = method == "forward" and "_old_forward" in vars(module)
    own = vars(module).get("_old_forward" if is_offloaded else method)
    return own is not None and getattr(own, "__func__", None) is not getattr(type(module), method)


def has_foreign_forward(model: Any) -> bool:
    """Whether the model's `forward` has been replaced.

    A wrapper, as for autocast, doesn't count.
    """
    # Accelerate's mixed precision wraps `forward`, and keeps what it wraps in `_original_forward`.
    own = inspect.unwrap(vars(model).get("_original_forward") or model.forward)
    return inspect.unwrap(getattr(own, "__func__", own)) is not inspect.unwrap(type(model).forward)


def check_class_method(module: Any, method: str, owners: tuple[str, ...], role: str) -> None:
    """Raise TypeError unless the module's class inherits `method`, unpatched, from an owner.

    `owners` are `class_name`s, and `role` is what the error calls the module.
    """
    # The `Overrides` classes are our own, which `fuse` mixes in, so they don't count as changes.
    classes = [cls for cls in type(module).__mro__ if not issubclass(cls, Overrides)]
    owner = next((cls for cls in classes if method in vars(cls)), None)
    if owner is None or class_name(owner) not in owners:
        name = type(module).__name__
        raise TypeError(f"the {role} is a {name}, which has a {method} of its own")
    package = owner.__module__.partition(".")[0]
    if getattr(vars(owner)[method], "__module__", "").partition(".")[0] != package:
        raise TypeError(f"the {method} of the class {owner.__name__} has been replaced")


def check_methods(
    module: Any, methods: tuple[str, ...], owners: tuple[str, ...], role: str
) -> None:
    """Raise TypeError if a subclass, an assignment or a patch has changed one of the `methods`."""
    for method in methods:
        check_class_method(module, method, owners, role)
        if is_replaced(module, method):
            raise TypeError(f"the {method} of its {type(module).__name__} has been replaced")
