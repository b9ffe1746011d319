"""Describes the importable transduct: signatures, names in pickles, operators and commands."""

import argparse
import contextlib
import importlib
import inspect
import io
import pickle
import pkgutil
import runpy
from unittest import mock

import torch

# Users get these from an allocator's methods, though no public module exports them.
RETURNED_CLASSES = ["AllocatorRecord", "AllocatorStats", "StreamStats"]
# Special methods whose presence promises nothing. `__init__` is listed under the class's name.
UNLISTED_METHODS = {
    *("__init__", "__new__", "__post_init__", "__del__", "__repr__", "__replace__"),
    *("__getattr__", "__setattr__", "__delattr__", "__getstate__", "__setstate__"),
    *("__annotate__", "__annotate_func__"),
}


def describe(listed):
    """`listed` supplies the former names in pickles, which the package itself does not reveal."""
    objects = public_objects()
    interface = {**describe_pickles(objects, listed), **describe_commands(command_parser())}
    for name, value in objects.items():
        describe_object = describe_class if inspect.isclass(value) else describe_function
        interface |= describe_object(f"python {name}", value)
    interface |= _joint_module_options(objects)
    interface.pop("python transduct.torch.JointRNNTLoss(**)", None)
    for schema in torch._C._jit_get_all_schemas():
        if schema.name.startswith("transduct::"):
            interface |= describe_operator(schema)
    return interface


def public_objects():
    package = importlib.import_module("transduct")
    children = [child.name for child in pkgutil.iter_modules(package.__path__)]
    modules = [importlib.import_module(f"transduct.{x}") for x in children if x[0] != "_"]
    objects = {name: unpickle("transduct._allocator_stats", name) for name in RETURNED_CLASSES}
    for module in [package, *modules]:
        for name in module.__all__:
            if callable(getattr(module, name)):
                objects[f"{module.__name__}.{name}"] = getattr(module, name)
    return objects


def describe_function(name, function, *, has_self=False):
    parameters = list(inspect.signature(function).parameters.values())
    interface = {name: ["callable"]}
    for position, parameter in enumerate(parameters[1:] if has_self else parameters):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            stars = "*" if parameter.kind == parameter.VAR_POSITIONAL else "**"
            interface[f"{name}({stars})"] = ["variadic"]
            continue
        facts = []
        if parameter.kind != parameter.KEYWORD_ONLY:
            facts.append(f"position {position}")
        if parameter.kind != parameter.POSITIONAL_ONLY:
            facts.append("keyword")
        if parameter.default is not parameter.empty:
            facts.append(f"default {_literal(parameter.default)}")
        interface[f"{name}({parameter.name})"] = facts
    return interface


def _literal(value):
    """Spells 1.0 as 1, since they are the same default."""
    return repr(value).removesuffix(".0")


def describe_class(name, cls):
    interface = describe_function(name, cls)
    interface[name].append("class")
    package = cls.__module__.partition(".")[0]
    own_bases = [base for base in cls.__mro__ if base.__module__.partition(".")[0] == package]
    for member in {member for base in own_bases for member in vars(base)} - UNLISTED_METHODS:
        if member.startswith("_") and not member.endswith("__"):
            continue
        value = inspect.getattr_static(cls, member)
        if isinstance(value, property):
            interface[f"{name}.{member}"] = ["readable", *(["writable"] if value.fset else [])]
        elif isinstance(value, classmethod | staticmethod):
            interface |= describe_function(f"{name}.{member}", getattr(cls, member))
            interface[f"{name}.{member}"].append("on the class")
        elif inspect.isfunction(value):
            interface |= describe_function(f"{name}.{member}", value, has_self=True)
    return interface


def _joint_module_options(objects):
    """If JointRNNTLoss has `**options`, the keywords of `joint_rnnt_loss` that those stand for."""
    own = inspect.signature(objects["transduct.torch.JointRNNTLoss"]).parameters
    if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in own.values()):
        return {}
    options = inspect.signature(objects["transduct.torch.joint_rnnt_loss"]).parameters
    return {
        f"python transduct.torch.JointRNNTLoss({name})": [
            "keyword",
            f"default {_literal(option.default)}",
        ]
        for name, option in options.items()
        if option.kind == option.KEYWORD_ONLY and name not in {*own, "training", "windows"}
    }


def unpickle(module, name):
    return pickle.Unpickler(io.BytesIO()).find_class(module, name)


def describe_pickles(objects, listed):
    names = {f"pickle {value.__module__}.{value.__qualname__}" for value in objects.values()}
    names |= {name for name in listed if name.startswith("pickle ")}
    interface = {}
    for name in names:
        with contextlib.suppress(ImportError, AttributeError):
            loaded = unpickle(*name.removeprefix("pickle ").rsplit(".", 1))
            interface[name] = [f"loads {key}" for key, value in objects.items() if value is loaded]
    return interface


def describe_operator(schema):
    name = f"operator {schema.name}.{schema.overload_name or 'default'}"
    interface = {name: [f"returns {str(schema).rpartition(' -> ')[2]}"]}
    for position, argument in enumerate(schema.arguments):
        facts = [f"{argument.type}{' written' if argument.is_write else ''}"]
        if not argument.kwarg_only:
            facts.append(f"position {position}")
        if argument.has_default_value():
            facts.append(f"default {_literal(argument.default_value)}")
        interface[f"{name}({argument.name})"] = facts
    return interface


def command_parser():
    """Starts `python -m transduct`, and stops it when it is about to parse its arguments."""
    stop = mock.patch.object(
        argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit
    )
    with stop as parse, contextlib.suppress(SystemExit):
        runpy.run_module("transduct", run_name="__main__")
    return parse.call_args.args[0]


def describe_commands(parser, name="command transduct"):
    interface = {name: ["exists"]}
    positionals = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, subparser in action.choices.items():
                interface |= describe_commands(subparser, f"{name} {command}")
        elif not isinstance(action, argparse._HelpAction):
            facts = [f"values {1 if action.nargs is None else action.nargs}"]
            if not action.required or action.nargs == "*":
                facts.append(f"default {_literal(action.default)}")
            facts += [f"choice {choice}" for choice in action.choices or []]
            for flag in action.option_strings or [f"argument {positionals.index(action)}"]:
                interface[f"{name}({flag})"] = facts
    return interface
