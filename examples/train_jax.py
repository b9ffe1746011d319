"""Train a small transducer with JAX and optax: `python examples/train_jax.py`.

Each label of the made-up data is "spoken" as a few noisy frames. The predictor sees only the last
label, and the delay penalty rises at every step without a second compilation.
"""

import argparse
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from transduct.jax import joint_rnnt_loss

BLANK, SYMBOLS, FEATURES, HIDDEN = 0, 12, 16, 32
BATCH, MOST_LABELS, FRAMES_PER_LABEL = 16, 6, 3
NOISE, DROPOUT, FINAL_DELAY_PENALTY = 0.3, 0.1, 0.01

Parameters = dict[str, jax.Array]


class Batch(NamedTuple):
    features: np.ndarray  # [B, T, FEATURES]
    targets: np.ndarray  # [B, U]
    frames: np.ndarray  # [B]
    labels: np.ndarray  # [B]


def make_batch(rng: np.random.Generator, sounds: np.ndarray) -> Batch:
    """Random transcripts in which no label follows itself, and their frames."""
    strides = rng.integers(1, SYMBOLS - 1, (BATCH, MOST_LABELS))
    targets = 1 + strides.cumsum(1) % (SYMBOLS - 1)
    labels = rng.integers(1, MOST_LABELS + 1, BATCH)
    clean = sounds[targets].repeat(FRAMES_PER_LABEL, axis=1)
    return Batch(rng.normal(clean, NOISE), targets, labels * FRAMES_PER_LABEL, labels)


def make_parameters(rng: np.random.Generator) -> Parameters:
    shapes = {
        "encoder": (FEATURES, HIDDEN),
        "embedding": (SYMBOLS, HIDDEN),
        "weight": (SYMBOLS, HIDDEN),
        "bias": (SYMBOLS,),
    }
    return {name: jnp.asarray(rng.normal(0, HIDDEN**-0.5, shape)) for name, shape in shapes.items()}


def loss_per_label(
    parameters: Parameters, batch: Batch, delay_penalty: jax.Array, key: jax.Array
) -> jax.Array:
    previous = jnp.pad(batch.targets, ((0, 0), (1, 0)), constant_values=BLANK)
    costs = joint_rnnt_loss(
        batch.features @ parameters["encoder"],
        parameters["embedding"][previous],
        parameters["weight"],
        parameters["bias"],
        batch.targets,
        batch.frames,
        batch.labels,
        blank=BLANK,
        delay_penalty=delay_penalty,
        dropout=DROPOUT,
        key=key,
    )
    return costs.sum() / batch.labels.sum()


def train(steps: int) -> None:
    rng = np.random.default_rng(0)
    sounds = rng.normal(size=(SYMBOLS, FEATURES))
    optimizer = optax.adam(0.02)
    penalty_at = optax.linear_schedule(0.0, FINAL_DELAY_PENALTY, steps)

    @jax.jit
    def update(
        parameters: Parameters, state: optax.OptState, batch: Batch, step: int
    ) -> tuple[Parameters, optax.OptState, jax.Array]:
        key = jax.random.fold_in(jax.random.key(0), step)
        loss, gradients = jax.value_and_grad(loss_per_label)(
            parameters, batch, penalty_at(step), key
        )
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(parameters, updates), state, loss

    parameters = make_parameters(rng)
    state = optimizer.init(parameters)
    for step in range(steps):
        parameters, state, loss = update(parameters, state, make_batch(rng, sounds), step)
        if step % 50 == 0 or step == steps - 1:
            print(f"step {step}: {loss:.3f} nats a label")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    train(parser.parse_args().steps)
