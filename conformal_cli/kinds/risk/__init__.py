"""Risk control: the items whose score reaches a cut."""
