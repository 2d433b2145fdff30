"""The port that agents connect to, and the connections to upstreams."""
