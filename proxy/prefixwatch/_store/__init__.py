"""Where turns are kept: a few operations, two backends that run them, and what is built on those."""
