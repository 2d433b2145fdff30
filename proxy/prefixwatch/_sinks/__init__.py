"""Where finished turns go: the log, the metrics and the recording."""
