"""Ready-made scores with no method, which become sets or intervals once a file shows which."""
