"""Trains with JAX and Grain, is killed, and resumes to the same weights."""

from typing import Any

import grain
import jax
import numpy as np
from train_common import Run, trial

import colsnap


@jax.jit
def update(weights: jax.Array, batch: dict[str, Any]) -> jax.Array:
    def loss(weights: jax.Array) -> jax.Array:
        logits = batch["image"].reshape(-1, 28 * 28) / 255 @ weights
        return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(batch["label"], 10)).sum(1).mean()

    return weights - 0.1 * jax.grad(loss)(weights)


def train(ds: colsnap.Dataset, run: Run) -> bytes:
    weights = np.zeros((28 * 28, 10), np.float32)
    # Without Grain: ds.iterate(32, shuffle=True, epochs=3), with state_dict and load_state_dict.
    batches = iter(grain.MapDataset.source(ds).shuffle(0).repeat(3).batch(32).to_iter_dataset())
    if run.saved:
        weights = run.saved["weights"]
        batches.set_state(run.saved["data"])

    def checkpoint() -> dict[str, Any]:
        return {"weights": np.asarray(weights), "data": batches.get_state()}

    for batch in batches:
        weights = update(weights, batch)
        run.stepped(checkpoint)
    return np.asarray(weights).tobytes()


if __name__ == "__main__":
    trial(train)
