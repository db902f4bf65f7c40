"""Trains with TensorFlow and tf.data, is killed, and resumes to the same weights."""

from typing import Any

import tensorflow as tf
from train_common import Run, trial

import colsnap

OPTIONS = {"batch_size": 32, "shuffle": True, "epochs": 3}


def train(ds: colsnap.Dataset, run: Run) -> bytes:
    tf.config.experimental.enable_op_determinism()
    weights = tf.Variable(run.saved["weights"] if run.saved else tf.zeros((28 * 28, 10)))
    dataset = ds.to_tf(**OPTIONS, state=run.saved and run.saved["data"], prefetch=2)

    @tf.function(input_signature=[dataset.element_spec])
    def update(batch: dict[str, tf.Tensor]) -> None:
        images = tf.reshape(tf.cast(batch["image"], tf.float32) / 255, (-1, 28 * 28))
        with tf.GradientTape() as tape:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(
                batch["label"], images @ weights
            )
            loss = tf.reduce_mean(losses)
        weights.assign_sub(0.1 * tape.gradient(loss, weights))

    def checkpoint() -> dict[str, Any]:
        # tf.data reads ahead, so the state comes from the number of steps that were trained on.
        state = ds.iterate(**OPTIONS).skip_steps(run.step).state_dict()
        return {"weights": weights.numpy(), "data": state}

    for batch in dataset:
        update(batch)
        run.stepped(checkpoint)
    return weights.numpy().tobytes()


if __name__ == "__main__":
    trial(train)
