"""The interface of a format, and what the families share."""
