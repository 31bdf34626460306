"""`adapt`, `predict --online` and `drift`, and which rows they have counted."""
