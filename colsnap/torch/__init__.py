"""PyTorch: a loader, and a sampler for those who keep their own `DataLoader`."""

from colsnap.index.seeds import batch_rng
from colsnap.torch.loader import Loader
from colsnap.torch.sampler import Sampler

__all__ = ["Loader", "Sampler", "batch_rng"]
