"""The edges that face the network: the relay, the admin port and the metrics."""
