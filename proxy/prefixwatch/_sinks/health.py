"""The state of the process itself."""

from collections import Counter

from prometheus_client import Histogram

_OVERHEAD_BUCKETS = (0.0005, 0.001, 0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)


class Health:
    def __init__(self) -> None:
        self.draining = False
        self.open_requests = 0
        self.shed = 0
        self.passed_over = 0  # turns that there was no time to judge
        self.denied = 0
        self.unjudged_posts = 0
        self.buffered_bytes = 0
        self.store_errors = 0
        self.analysis_errors = 0
        self.sink_errors = 0
        self.unchecked_budgets = 0
        self.upstream_errors: Counter[str] = Counter(unreachable=0, timeout=0, cut=0)
        self.overhead = Histogram(
            "prefixwatch_overhead_seconds",
            "Time from a turn's last byte arriving until it is forwarded or refused.",
            buckets=_OVERHEAD_BUCKETS,
            registry=None,
        )
