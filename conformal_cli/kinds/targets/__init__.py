"""Several targets, all covered at once: an interval task for each, under one limit."""
