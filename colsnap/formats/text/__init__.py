"""JSON Lines, CSV and lines of text. Start with `guessing.py`."""
