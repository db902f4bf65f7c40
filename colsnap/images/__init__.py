"""Encoded images as arrays. Needs `colsnap[images]`."""

try:
    from colsnap.images.batches import decode
except ModuleNotFoundError as error:
    raise ImportError("colsnap.images needs its extra: pip install 'colsnap[images]'") from error

__all__ = ["decode"]
