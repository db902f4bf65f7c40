"""Other programs' files to batches and back. `table.py` lists the formats, and says what one is."""
