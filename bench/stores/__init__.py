"""Every store that is measured. A peer imports its library only when it is used."""

from bench.stores.base import BATCH, Access, Reader, Store
from bench.stores.native import Colsnap, Floor
from bench.stores.records import ArrayRecord, Bagz, Lmdb, Mosaic
from bench.stores.tables import ArrowBatches, ArrowIpc, HuggingFace, Lance, Vortex
from bench.stores.tfdata import TfData

STORES: dict[str, type[Store]] = {
    store.name: store
    for store in (
        *(Colsnap, Floor, Lmdb, Bagz, ArrayRecord, Mosaic),
        *(ArrowIpc, ArrowBatches, Vortex, Lance, HuggingFace, TfData),
    )
}

__all__ = ["BATCH", "STORES", "Access", "Colsnap", "Reader", "Store", "TfData"]
