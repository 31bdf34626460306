"""The kinds of prediction, and the functions that they share. `kind.py` says what a kind is; `table.py` lists them."""
