"""Whole processes timed side by side with the scripts that a user would write instead. See docs/performance.md."""
