"""The JAX losses on two CPU devices, with no PyTorch. `test_jax_processes.py` runs this."""

import sys

sys.modules["torch"] = None

import jax  # noqa: E402
import numpy as np  # noqa: E402
import pytest  # noqa: E402
from jax.sharding import AxisType, NamedSharding, PartitionSpec  # noqa: E402

import transduct.jax  # noqa: E402

jax.config.update("jax_num_cpu_devices", 2)
rng = np.random.default_rng(0)
logits, encoded, predicted, weight = (
    rng.normal(size=shape).astype("f4") for shape in [(2, 9, 5, 6), (2, 9, 8), (2, 5, 8), (6, 8)]
)
integers = rng.integers(1, 6, (2, 4)), np.array([9, 7]), np.array([4, 2])
too_long = integers[0], np.array([9, 70]), integers[2]
wanted = transduct.rnnt_loss(logits, *integers)
BY_BATCH, WHOLE = PartitionSpec("batch"), PartitionSpec()


def total(*arrays):
    return transduct.jax.rnnt_loss(*arrays, blank=0).sum()


def fused_total(weight, encoded, predicted, *integers):
    return transduct.jax.joint_rnnt_loss(encoded, predicted, weight, None, *integers, blank=0).sum()


def sharded(kind, *arrays):
    mesh = jax.make_mesh((2,), ("batch",), axis_types=(kind,))
    return mesh, jax.device_put(arrays, NamedSharding(mesh, BY_BATCH))


def summed(function, mesh, specs, **options):
    def local(*arrays):
        return jax.lax.psum(function(*arrays), "batch")

    mapped = jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=WHOLE, **options)
    return jax.jit(jax.value_and_grad(mapped))


def check(got, costs, gradient):
    np.testing.assert_allclose(got[0], costs.sum(), rtol=1e-6)
    np.testing.assert_allclose(got[1], gradient, atol=1e-5)


def second_device():
    device = jax.devices()[1]
    there = jax.device_put(logits, device)
    traced = jax.jit(jax.value_and_grad(total))(there, *integers)
    costs, gradient = transduct.rnnt_loss(there, *integers)
    assert {array.device for array in (*traced, costs, gradient)} == {device}
    check(traced, *wanted)
    check((costs.sum(), gradient), *wanted)


def under_jit():
    step = jax.jit(jax.value_and_grad(total))
    with pytest.raises(
        (jax.errors.JaxRuntimeError, ValueError), match="logit_lengths: utterance 1"
    ):
        jax.block_until_ready(step(*sharded(AxisType.Auto, logits, *too_long)[1]))
    _, arrays = sharded(AxisType.Auto, logits, *integers)
    check(step(*arrays), *wanted)
    with pytest.raises(ValueError, match="logits is sharded over several devices"):
        transduct.rnnt_loss(*arrays)
    with pytest.raises(ValueError, match=r"logits is sharded .* jax\.shard_map"):
        step(*sharded(AxisType.Explicit, logits, *integers)[1])


def under_shard_map(kind, check_vma):
    mesh, arrays = sharded(kind, logits, *integers)
    step = summed(total, mesh, BY_BATCH, check_vma=check_vma)
    cost, gradient = jax.device_get(step(*sharded(kind, logits, *too_long)[1]))
    assert np.isnan(cost) and np.isnan(gradient[1]).any()
    np.testing.assert_array_equal(gradient[0], wanted[1][0])
    check(step(*arrays), *wanted)

    # Every device has the whole weight, whose gradient is the sum of theirs.
    mesh, arrays = sharded(kind, encoded, predicted, *integers)
    step = summed(fused_total, mesh, (WHOLE, *[BY_BATCH] * len(arrays)), check_vma=check_vma)
    costs, gradients = transduct.joint_rnnt_loss(
        encoded, predicted, weight, None, *integers, blank=0
    )
    whole = jax.device_put(weight, NamedSharding(mesh, WHOLE))
    check(step(whole, *arrays), costs, gradients[2])
    assert np.isnan(step(whole, *sharded(kind, encoded, predicted, *too_long)[1])[0])


second_device()
under_jit()
under_shard_map(AxisType.Explicit, check_vma=True)
under_shard_map(AxisType.Auto, check_vma=False)
