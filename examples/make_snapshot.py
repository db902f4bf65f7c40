"""Makes the example snapshot with TensorFlow, from the files of Fashion-MNIST's test set.

Usage: python examples/make_snapshot.py FASHION_MNIST_FOLDER OUTPUT
"""

import gzip
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

COUNT = 1000


def read_idx(path: Path, header: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    source, output = Path(sys.argv[1]), sys.argv[2]
    images = read_idx(source / "t10k-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
    labels = read_idx(source / "t10k-labels-idx1-ubyte.gz", 8).astype(np.int64)
    ds = tf.data.Dataset.from_tensor_slices({"image": images[:COUNT], "label": labels[:COUNT]})
    ds.save(output, compression="GZIP")
