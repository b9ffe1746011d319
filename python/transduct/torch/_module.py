"""The base of `RNNTLoss` and `JointRNNTLoss`, whose attributes are their function's options.

The names and defaults come from the function's signature, so a new option needs no change here.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar

import torch

from transduct._loss.keywords import OPTIONS
from transduct._runtime.arguments import integer
from transduct.torch._reduction import check_reduction

# These are not options: `forward` takes `windows`, and passes the module's own `training`.
_FROM_EACH_CALL = ("windows", "training")


def refuse_scripted_call() -> None:
    """Raise in TorchScript. A model that holds a loss but does not call it still scripts."""
    raise RuntimeError(
        "the transducer loss can't be called from TorchScript: call it outside the scripted "
        "model, or use torch.export or torch.compile"
    )


def _stored(name: str, value: Any) -> Any:
    """Check an option, and return the value for its attribute.

    The attribute is passed to the function at each call. So a string or a None stays one, although
    the option's check turns it into a number or a list for the extension.
    """
    if name == "blank":
        return integer(value, name)
    if name == "reduction":
        check_reduction(value)
    if name not in OPTIONS:
        return value
    checked = OPTIONS[name].check(value, name)
    if isinstance(value, str):
        return value.lower()
    return None if value is None else checked


class LossModule(torch.nn.Module):
    """A module with one attribute for each option. Decorate a subclass with `with_options_of`."""

    _option_names: ClassVar[tuple[str, ...]] = ()

    def _set_options(self, options: Mapping[str, Any]) -> None:
        for name in options:
            if name not in self._option_names:
                raise TypeError(f"{type(self).__name__} has no option {name}")
        for name in self._option_names:
            setattr(self, name, _stored(name, options.get(name, getattr(self, name, None))))

    def _get_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._option_names}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._get_options().items())


Subclass = TypeVar("Subclass", bound=type[LossModule])


def with_options_of(function: Callable[..., Any]) -> Callable[[Subclass], Subclass]:
    """Give a module `blank`, and each argument of `function` that has a default."""
    defaults = {
        name: parameter.default
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.default is not parameter.empty and name not in _FROM_EACH_CALL
    }

    def decorate(module: Subclass) -> Subclass:
        module._option_names = tuple(dict.fromkeys(["blank", *defaults]))
        # A module that was pickled before an option existed finds it on the class.
        for name, default in defaults.items():
            setattr(module, name, default)
        return module

    return decorate
