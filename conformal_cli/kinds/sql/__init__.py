"""`conformal sql`: what the kinds share. Each kind that has a SQL form keeps it in its own `sql.py`."""
