"""The server's counters, for Prometheus. They tell nothing of any frame or question."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.open = Gauge("deixis_open", "Chats and live sessions in progress.", ["kind"], registry=registry)
        self.frames = Counter(
            "deixis_frames", "Live frames, by what became of them.", ["fate"], registry=registry
        )
        self.answers = Histogram(
            "deixis_answer_seconds",
            "A chat's whole answer, or a live first token.",
            ["kind"],
            registry=registry,
            buckets=(0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60),
        )
