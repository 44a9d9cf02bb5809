"""Times the decoding of detection heads with NMS: as a CUDA graph on a GPU, and as an eager call on the CPU."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from sparsevox.detection import AnchorDecoder, CenterDecoder, Nms

# The logits of a map, from its shape.
LOGIT_PATTERNS: dict[str, Callable[..., Tensor]] = {
    "few pass": lambda *shape: make_smooth_noise(*shape) - 5,
    "all pass": lambda *shape: make_smooth_noise(*shape) + 3,
    "all tie": lambda *shape: torch.ones(shape),
}


def make_smooth_noise(*shape: int) -> Tensor:
    """Returns noise whose maxima are clustered, as those of a trained head are."""
    coarse = torch.randn(*shape[:2], shape[2] // 8, shape[3] // 8)
    return torch.nn.functional.interpolate(coarse, shape[2:], mode="bicubic") + 0.1 * torch.randn(shape)


def list_workloads(device: str) -> Iterator[tuple[str, Callable[[], Tensor]]]:
    def upload(values: Tensor) -> Tensor:
        return values.to(device, torch.float32 if device == "cpu" else torch.half, memory_format=torch.channels_last)

    task_labels = [[0], [1, 2], [3, 4], [5], [6, 7], [8, 9]]
    center = CenterDecoder(task_labels, (-54, -54), (0.6, 0.6), Nms(0.2, max_boxes=83), has_velocity=True)
    for pattern, make_logits in LOGIT_PATTERNS.items():
        tasks = [
            [upload(make_logits(1, len(labels), 180, 180))]
            + [upload(0.3 * torch.randn(1, count, 180, 180)) for count in (2, 1, 3, 2, 2)]
            for labels in task_labels
        ]
        yield f"6 centre tasks of 180x180, top-500, {pattern}", partial(center, tasks)

    sizes = [(3.9, 1.6, 1.56), (0.8, 0.6, 1.73), (1.76, 0.6, 1.73)]
    anchors = [(-1, *size, yaw) for size in sizes for yaw in (0, 1.57)]
    for threshold in (0.01, 0.7):
        anchor = AnchorDecoder(anchors, 3, (0, -40), (0.4, 0.4), Nms(threshold), direction_bin_count=2)
        for pattern, make_logits in LOGIT_PATTERNS.items():
            maps = [make_logits(1, 18, 200, 176), 0.1 * torch.randn(1, 42, 200, 176), torch.randn(1, 12, 200, 176)]
            yield f"211,200 anchors, top-4096, IoU {threshold}, {pattern}", partial(anchor, *map(upload, maps))


def measure_milliseconds(decode: Callable[[], Tensor], device: str) -> float:
    """Returns the median time of one call."""
    run: Callable[[], object] = decode
    call_count = 1
    if device != "cpu":
        graph, call_count = torch.cuda.CUDAGraph(), 50
        with torch.cuda.graph(graph):
            for _ in range(call_count):
                decode()

        def run() -> None:
            graph.replay()
            torch.cuda.synchronize()

    times = []
    for _ in range(15):
        start = time.perf_counter()
        run()
        times.append(1e3 * (time.perf_counter() - start) / call_count)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    device = parser.parse_args().device
    torch.manual_seed(0)
    for name, decode in list_workloads(device):
        box_count = int((decode()[..., -1] >= 0).sum())
        print(f"{name}: {box_count} boxes in {measure_milliseconds(decode, device):.3f} ms")


if __name__ == "__main__":
    main()
