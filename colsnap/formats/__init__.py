"""Other programs' files to batches and back."""
