"""Finds a model's `Family`: the description of how to decode and fuse that kind of model."""

import functools
import importlib
import pkgutil
from typing import Any

from transduct._models import families
from transduct._models.family import Family, Transducer
from transduct._models.recognition import class_name, unwrapped
from transduct._models.weights import evaluating


@functools.cache
def all_families() -> tuple[Family, ...]:
    """The `FAMILY` of each file in the folder `families`."""
    files = pkgutil.iter_modules(families.__path__, f"{families.__name__}.")
    return tuple(importlib.import_module(file.name).FAMILY for file in files)


def family_of(model: Any) -> Family:
    """The family that lists the model's class, or its nearest base. Raises TypeError if none."""
    by_class = {name: family for family in all_families() for name in family.classes}
    for cls in type(model).__mro__:
        if class_name(cls) in by_class:
            return by_class[class_name(cls)]
    raise TypeError(
        f"{type(model).__name__} is not a transducer of a known family. Those are "
        f"{', '.join(by_class)} and their subclasses"
    )


def read_model(model: Any) -> Transducer:
    """The weights and settings that the decoder needs.

    Raises TypeError for an unsupported model.
    """
    model = unwrapped(model)
    try:
        family = family_of(model)
        with evaluating(model):
            return family.read(model)
    except TypeError as error:
        raise TypeError(
            f"{error}. Give its weights, or a function for its predictor, to transduct.Decoder(...)"
        ) from error
