"""Keeping the fewest items of each example that hold a positive one. It builds on the long tables of `risk`."""
