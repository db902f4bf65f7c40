"""Whatever holds Arrow record batches: Parquet, Arrow IPC, Hugging Face folders, data frames."""
