"""Outliers: the rows whose anomaly score is past the limit."""
