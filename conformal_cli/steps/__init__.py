"""What each command does: a source in, a result out. The command line, the API and Spark all call these."""
