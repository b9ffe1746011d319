"""Turns the declarations in `options.py` into the keywords of a public function.

A loss takes `**options`, and has a `Keywords` object for the group of options that it accepts. That
object checks each call's keywords, and adds them to the function's signature and docstring.
"""

import inspect
import textwrap
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, get_args, get_type_hints

from transduct._loss.options import AllOptions, Option
from transduct._runtime.arguments import integer

Function = TypeVar("Function", bound=Callable[..., Any])

# `blank` and every option, by name, as the extension takes them.
Options = dict[str, Any]


def declared_in(group: type) -> dict[str, Option]:
    """The options of a class in `options.py`, whose fields are `Annotated[type, Option]`."""
    hints = get_type_hints(group, include_extras=True)
    return {name: get_args(hint)[1] for name, hint in hints.items()}


OPTIONS = declared_in(AllOptions)
DEFAULTS = {name: option.check(option.default, name) for name, option in OPTIONS.items()}


def check_options(blank: int, **given: Any) -> Options:
    """A complete `Options`: the given values, checked, and the defaults of all other options."""
    options = {**DEFAULTS, "blank": integer(blank, "blank")}
    for name, value in given.items():
        options[name] = OPTIONS[name].check(value, name)
    # An empty `big_blank_durations` counts too. Only `given` tells it from None, which becomes [].
    has_durations = (
        given.get("durations") is not None or given.get("big_blank_durations") is not None
    )
    if not has_durations and options["sigma"] != 0:
        raise ValueError("sigma needs durations")
    return options


class Keywords:
    """The options that the function or class `name` takes in its `**options`."""

    def __init__(self, name: str, group: type) -> None:
        self.name = name
        self.options = declared_in(group)
        self._types = get_type_hints(group)

    def refuse_others(self, given: Mapping[str, Any]) -> None:
        """Raise as Python does for a keyword that a function lacks."""
        for name in given:
            if name not in self.options:
                raise TypeError(f"{self.name}() got an unexpected keyword argument '{name}'")

    def check(self, given: Mapping[str, Any], blank: int, **others: Any) -> Options:
        """Check the caller's `**options`, and `others`, which the function takes or sets itself."""
        self.refuse_others(given)
        return check_options(blank, **given, **others)

    def documented(self, function: Function) -> Function:
        """Show the options in the signature and the docstring of a function with `**options`."""
        signature = inspect.signature(function)
        *named, rest = signature.parameters.values()
        keywords = [
            inspect.Parameter(
                name, rest.KEYWORD_ONLY, default=option.default, annotation=self._types[name]
            )
            for name, option in self.options.items()
        ]
        vars(function)["__signature__"] = signature.replace(parameters=[*named, *keywords])
        del function.__annotations__[rest.name]
        function.__annotations__.update(self._types)
        lines = [
            textwrap.fill(f"{name}: {option.description}", 92, subsequent_indent="    ")
            for name, option in self.options.items()
        ]
        listed = textwrap.indent("\n".join(lines), "    ")
        function.__doc__ = f"{inspect.getdoc(function) or ''}\n\nKeyword Args:\n{listed}".lstrip()
        return function
