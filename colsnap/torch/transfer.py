"""Batches on their way from a worker to the main process.

Left to itself, torch sets up new shared memory for every tensor, and new pages cost ten times as
much as a copy. Here a message's arrays go through one block, which is used again and again.
"""

from __future__ import annotations

import io
import os
import pickle
from typing import Any, NamedTuple

import numpy as np
import torch

from colsnap.codecs.tensors import Array

_SLOTS = 4  # a worker has two messages under way while the main process copies a third
_ALIGNMENT = 64
_MIN_SHARED = 1 << 16  # less than this goes through the pipe


class _Pickler(pickle.Pickler):
    """Pickles plain tensors as arrays, whose memory can then travel apart from the pickle."""

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is not torch.Tensor or obj.requires_grad:
            return NotImplemented
        try:
            bits = obj.view(torch.int16) if obj.dtype is torch.bfloat16 else obj
            return _as_tensor, (bits.numpy(), obj.dtype)
        except (TypeError, RuntimeError):  # sparse, on a device, or of a dtype that NumPy lacks
            return NotImplemented


def _as_tensor(array: Array, dtype: torch.dtype) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    return tensor if tensor.dtype is dtype else tensor.view(dtype)


class Message(NamedTuple):
    """A pickle, and where the memory of its arrays lies in a block.

    A shared block comes with its first message only, and is known by its `slot` from then on.
    Its first byte is set for as long as the receiver still needs it.
    """

    pickled: bytes
    spans: list[tuple[int, int]]
    slot: tuple[int, int]
    block: Any


class Sender:
    """Makes one worker's messages."""

    def __init__(self) -> None:
        self._blocks: dict[int, Array] = {}
        self._made = 0

    def pack(self, content: Any) -> Message:
        """Anything that pickles, as a message."""
        file, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
        _Pickler(file, 5, buffer_callback=buffers.append).dump(content)
        spans, size = [], _ALIGNMENT
        for buffer in buffers:
            spans.append((size, size + len(buffer.raw())))
            size = -(-spans[-1][1] // _ALIGNMENT) * _ALIGNMENT
        slot, memory, block = self._room(size)
        memory[0] = 1
        for buffer, (start, stop) in zip(buffers, spans, strict=True):
            memory.data[start:stop] = buffer.raw()
        return Message(file.getvalue(), spans, (os.getpid(), slot), block)

    def _room(self, size: int) -> tuple[int, Array, Any]:
        """A slot with `size` free bytes, their memory, and what the receiver lacks to see it."""
        if size < _MIN_SHARED:
            memory = np.zeros(size, np.uint8)
            return -1, memory, memory
        for slot, memory in self._blocks.items():
            if len(memory) >= size and not memory[0]:
                return slot, memory, None
        block: Any = torch.empty(size + size // 4, dtype=torch.uint8)  # batches vary in size
        # A message that is never opened keeps its block, until a newer one takes the slot.
        slot, self._made = self._made % _SLOTS, self._made + 1
        self._blocks[slot] = block.share_memory_().numpy()
        return slot, self._blocks[slot], block


class Receiver:
    """Opens messages, each at most once, and each worker's in the order they were made."""

    def __init__(self) -> None:
        self._blocks: dict[tuple[int, int], Array] = {}

    def open(self, message: Message) -> Any:
        """The content, in memory of its own."""
        pickled, spans, slot, block = message
        if block is not None:
            self._blocks[slot] = block if isinstance(block, np.ndarray) else block.numpy()
        memory = self._blocks[slot][: spans[-1][1] if spans else 0].copy()
        self._blocks[slot][0] = 0
        return pickle.loads(pickled, buffers=[memory.data[start:stop] for start, stop in spans])
