"""The public functions that do a whole piece of work, such as a build or an export."""
