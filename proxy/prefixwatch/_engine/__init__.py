"""One turn from start to end. `driver.py` runs the stages in order, and is the place to start reading."""
