"""CV+: intervals from the errors of cross-validation, around the predictions of every fold's model."""
