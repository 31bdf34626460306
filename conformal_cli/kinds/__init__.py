"""The kinds of prediction, a folder for each. `table.py` lists them, and no other package knows their names."""
