"""A user's batch, on its way to an intake."""

from __future__ import annotations

from colsnap.codecs.aliases import Batch
from colsnap.engine.write.intake import Intake, speaks_arrow


def write_batch(intake: Intake, batch: Batch) -> None:
    """Add elements, given as a column of rows for each leaf or as Arrow."""
    if type(batch) is not dict and speaks_arrow(batch):
        from colsnap.engine.write import arrow  # which imports pyarrow

        arrow.write(intake, batch)
    else:
        intake.write_batch(batch)
