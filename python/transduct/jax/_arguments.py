"""Divides a JAX call's arguments into static options and traced arrays.

Options are fixed when the call is traced, so a new value compiles it again. The *scheduled*
options, such as `delay_penalty`, may change at each step, and so may be given as arrays instead.
Random draws become arrays too.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from transduct._loss.keywords import OPTIONS, Keywords, Options
from transduct._loss.options import check_omega, scheduled
from transduct.jax._sharding import refuse_explicit_sharding

Arrays = dict[str, jax.Array]

_SCHEDULED = [name for name, option in OPTIONS.items() if option.check is scheduled]
_OPTIONAL = ("bias", "windows")
_REAL = (jnp.floating, jnp.integer)


def as_arrays(**given: Any) -> Arrays:
    """The arguments as JAX's arrays, without the optional ones that are None."""
    return {
        name: _as_array(value, name)
        for name, value in given.items()
        if value is not None or name not in _OPTIONAL
    }


def as_integers(targets: Any, logit_lengths: Any, target_lengths: Any, windows: Any) -> Arrays:
    """`as_arrays` of the integers that every loss takes."""
    return as_arrays(
        targets=targets, logit_lengths=logit_lengths, target_lengths=target_lengths, windows=windows
    )


def _as_array(value: Any, name: str) -> jax.Array:
    if isinstance(value, list | tuple) and not any(map(_is_traced, jax.tree.leaves(value))):
        try:
            value = np.array(value)
        except ValueError as error:
            raise ValueError(f"{name} has rows of different lengths; pad them") from error
        value = value if value.size else value.astype(np.int32)
    if isinstance(value, np.ndarray):
        value = _for_jax(value)
    try:
        array = jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} must be an array of numbers, not {type(value).__name__}"
        ) from error
    refuse_explicit_sharding(array, name)
    return array


def _for_jax(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Convert to the native byte order, and clip int64 that JAX would wrap round into int32."""
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    if array.dtype != np.int64 or jax.dtypes.canonicalize_dtype(np.int64) == np.int64:
        return array
    limits = np.iinfo(np.int32)
    return array.clip(limits.min, limits.max).astype(np.int32)


def _is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def split_options(
    keywords: Keywords, given: Mapping[str, Any], blank: int, **others: Any
) -> tuple[Options, Arrays]:
    """The checked static options, and separately the scheduled options given as JAX arrays."""
    keywords.refuse_others(given)
    for name, value in {**given, **others, "blank": blank}.items():
        if name not in _SCHEDULED and any(map(_is_traced, jax.tree.leaves(value))):
            raise TypeError(f"{name} is traced, but must be a static argument of jit")
    scalars = {name: given[name] for name in _SCHEDULED if isinstance(given.get(name), jax.Array)}
    for name, value in scalars.items():
        if value.ndim != 0 or not any(jnp.issubdtype(value.dtype, x) for x in _REAL):
            raise TypeError(f"{name} must be a real scalar, not {jax.typeof(value)}")
    fixed = {name: value for name, value in given.items() if name not in scalars}
    options = keywords.check(fixed, blank, **others)
    if "sigma" in scalars and not options["durations"]:
        raise ValueError("sigma needs durations")
    return options, scalars


def draw(options: Options, omega: float, key: Any) -> tuple[Options, Arrays]:
    """Make the random draws for `omega` and dropout from `key`.

    Returns the options, and the drawn arrays by name. An `omega` of 0 or 1 needs no draw, and sets
    the option `ignore_durations` directly.
    """
    if _is_traced(omega):
        raise TypeError("omega is traced, but must be a static argument of jit")
    omega = check_omega(omega, has_durations=bool(options["durations"]))
    options = {**options, "ignore_durations": omega == 1}
    in_doubt, drops = 0 < omega < 1, options["dropout"] > 0  # Whether each needs a draw.
    if not in_doubt and not drops:
        return options, {}
    if key is None:
        raise ValueError(f"{'omega' if in_doubt else 'dropout'} needs key, a JAX PRNG key")
    try:
        for_omega, for_dropout = jax.random.split(key)
    except (TypeError, ValueError) as error:
        raise TypeError("key must be one JAX PRNG key, such as jax.random.key(0)") from error
    drawn = {}
    if in_doubt:
        # An integer, since the extension views no booleans.
        drawn["ignore_durations"] = jax.random.bernoulli(for_omega, omega).astype(jnp.int32)
    if drops:
        drawn["seed"] = jax.random.bits(for_dropout, (2,), jnp.uint32)  # Read as 64 bits.
    return options, drawn
