"""Sets from lists of candidates that differ from row to row. The methods are those of `sets`."""
