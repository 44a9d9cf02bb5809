"""Times ranges of GPU work."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class CUDAKernelTimer:
    """Measures the `record` blocks with CUDA events. It is disabled if `enable` is false or there is no GPU."""

    def __init__(self, enable: bool = True) -> None:
        if enable:
            import torch

            enable = torch.cuda.is_available()
        self.enable = enable
        self._names: list[str] = []
        self._events: dict[str, tuple[Any, Any]] = {}

    @contextmanager
    def namespace(self, name: str) -> Iterator[None]:
        """Prefixes the names that are recorded in the block with `name` and a dot."""
        self._names.append(name)
        try:
            yield
        finally:
            self._names.pop()

    @contextmanager
    def record(self, name: str, stream: int = 0) -> Iterator[None]:
        """Times the work that the block enqueues on the CUDA stream with the handle `stream`."""
        if not self.enable:
            yield
            return
        import torch

        cuda_stream = torch.cuda.ExternalStream(stream) if stream else torch.cuda.default_stream()
        with self.namespace(name):
            start = cuda_stream.record_event(torch.cuda.Event(enable_timing=True))
            yield
            stop = cuda_stream.record_event(torch.cuda.Event(enable_timing=True))
            self._events[".".join(self._names)] = (start, stop)

    def get_all_pair_time(self) -> dict[str, float]:
        """Waits for the recorded work, and returns the duration of each name in milliseconds."""
        for _, stop in self._events.values():
            stop.synchronize()
        return {name: start.elapsed_time(stop) for name, (start, stop) in self._events.items()}

    @staticmethod
    def collect_by_name(name: str, res: dict[str, float]) -> dict[str, float]:
        """Returns the entries of `res` whose key has `name` as one of its dot-separated components."""
        return {key: duration for key, duration in res.items() if name in key.split(".")}
