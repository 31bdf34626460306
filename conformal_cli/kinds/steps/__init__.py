"""The steps of calibration that the kinds share. Each kind calls those that it needs, in its own order."""
