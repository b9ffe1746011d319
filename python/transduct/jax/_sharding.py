"""Sharding rules for the losses, which JAX can't infer for a callback.

Inside `shard_map`, an array's type says along which mesh axes it *varies* between devices. A
callback's results lack that information, so we mark them ourselves.
"""

from collections.abc import Iterable
from typing import Any

import jax


def refuse_explicit_sharding(array: jax.Array, name: str) -> None:
    """Raise for an explicitly sharded array, whose gradient would lose its sharding."""
    if any(axis is not None for axis in jax.typeof(array).sharding.spec):
        raise ValueError(
            f"{name} is sharded over an explicit mesh axis; call the loss inside jax.shard_map"
        )


def inside_shard_map() -> bool:
    """Whether the code being traced runs on several devices, each with data of its own."""
    mesh = jax.sharding.get_abstract_mesh()
    return any(mesh.shape[axis] > 1 for axis in mesh.manual_axes)


def varying_axes(arrays: Iterable[jax.Array]) -> frozenset[Any]:
    """The axes of `shard_map` along which any of `arrays` differs between devices."""
    types = [jax.typeof(array) for array in arrays]
    # Versions of JAX differ in this attribute's name, and in `pcast` or `pvary` below.
    return frozenset().union(*(x.mat.varying if hasattr(x, "mat") else x.vma for x in types))


def as_varying(array: jax.Array, axes: frozenset[Any]) -> Any:
    """`array`, marked as differing along `axes`. Its gradient is summed along those it gains."""
    gained = tuple(sorted(axes - varying_axes([array]), key=str))
    if not gained:
        return array
    lax: Any = jax.lax
    return (
        lax.pcast(array, gained, to="varying")
        if hasattr(lax, "pcast")
        else lax.pvary(array, gained)
    )
