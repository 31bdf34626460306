"""`--truth`: joining labels from another file."""
