"""`transduct.jax.rnnt_loss` under `jit`, beside the NumPy function on the same padded logits."""

from collections.abc import Iterator

import jax
import numpy as np
from runner import Page, milliseconds
from targets import Figure

import transduct
import transduct.jax
from transduct._cli.bench.batch import pad
from transduct._cli.bench.measure import Contender
from transduct._cli.bench.workloads import BLANK, WARM_UP, WORKLOADS


def value_and_gradient(logits: jax.Array, *integers: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jax.value_and_grad(lambda x: transduct.jax.rnnt_loss(x, *integers, blank=BLANK).sum())(
        logits
    )


def in_jax(page: Page) -> Iterator[Figure]:
    workload = WARM_UP if page.smoke else WORKLOADS["libri8"]
    logits = jax.device_put(pad(workload, workload.logits(), np.zeros(workload.padded_shape, "f4")))
    arguments = (logits, *map(jax.numpy.asarray, workload.integers))
    on_host = [np.asarray(array) for array in arguments]  # The same memory.
    fresh = jax.jit(value_and_gradient).lower(*arguments).compile()
    # XLA writes the gradient into the memory of the last one, which is donated for that.
    recycling = jax.jit(
        lambda _last, *given: value_and_gradient(*given), donate_argnums=0, keep_unused=True
    )
    last = [recycling(fresh(*arguments)[1], *arguments)[1].block_until_ready()]

    def recycle() -> None:
        last.append(recycling(last.pop(), *arguments)[1].block_until_ready())

    steps = [
        Contender("The NumPy function", lambda: transduct.rnnt_loss(*on_host, BLANK)),
        Contender("JAX", lambda: jax.block_until_ready(fresh(*arguments))),
        Contender("JAX, with the last gradient donated", recycle),
    ]
    numpy, *results = page.measure(steps, 11).values()
    page.table("jax", ["Call", "ms"], [[x.name, milliseconds(x)] for x in (numpy, *results)])
    for result in results:
        yield f"{result.name} / NumPy", result.median / numpy.median, "<=", 1.15
    # The gradient is 1, and a copy of the logits would make it 2.
    yield "JAX, peak memory / logits", results[0].peak_bytes / logits.nbytes, "<=", 1.1
