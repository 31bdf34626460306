"""`run`: the nightly job, as a layer over the other commands."""
