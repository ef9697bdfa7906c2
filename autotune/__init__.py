"""Search spaces, the cost model, measuring, logs and the command line."""
