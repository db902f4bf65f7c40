"""Until `upkeep` imports it from its new place."""

from colsnap.jobs.parallel.workers import Workers as Workers
