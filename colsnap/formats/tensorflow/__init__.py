"""tf.data snapshots and TFRecord files, without TensorFlow."""
