"""prefixwatch is a command, not a library: every module in this package is private."""
