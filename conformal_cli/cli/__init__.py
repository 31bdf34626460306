"""The command line: a file for each command, each of them flags and then one call to a step."""
