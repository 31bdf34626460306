"""Files and frames to Arrow batches and back, and batches to validated arrays."""
