"""Prediction intervals: the values whose score is within the limit."""
