"""Prediction sets: the classes whose score is within the limit."""
