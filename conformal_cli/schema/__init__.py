"""The records of a threshold file: plain data, with no knowledge of any kind."""
