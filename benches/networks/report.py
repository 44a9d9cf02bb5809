"""Formats results as Markdown tables."""

from collections.abc import Sequence
from typing import NamedTuple

from .measurement import Measurement, Mode
from .runner import Result

_EAGER_MODES: dict[Mode, Mode] = {"engine": "inference", "compiled training": "training"}


class Section(NamedTuple):
    """A table of absolute figures, and a row of the summary."""

    title: str
    device: str
    mode: Mode

    def get_measurements(self, result: Result) -> dict[str, Measurement]:
        """Returns the measurement of each library. The baseline of a compiled mode is spconv's eager mode."""
        baseline = _EAGER_MODES.get(self.mode, self.mode)
        return {
            library_name: by_mode[baseline if library_name == "spconv" else self.mode]
            for library_name, by_mode in result.measurements.items()
        }


SECTIONS = [
    Section("Inference with the engine, float16", "cuda", "engine"),
    Section("Eager inference, float16", "cuda", "inference"),
    Section("Compiled training, float16 autocast", "cuda", "compiled training"),
    Section("Eager training, float16 autocast", "cuda", "training"),
    Section("Inference on the CPU, float32", "cpu", "inference"),
]


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Aligns the first column left and the others right, and omits the columns that are empty in all `rows`."""
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    lines = ["| " + " | ".join(cells) + " |" for cells in zip(*columns, strict=True)]
    return "\n".join([lines[0], "|---|" + "--:|" * (len(columns) - 1), *lines[1:]])


def format_number(value: float | None, format_spec: str) -> str:
    return "" if value is None else format(value, format_spec)


def format_section(section: Section, results: list[Result]) -> str:
    metrics = [("wall_ms", "wall ms", ".2f"), ("gpu_ms", "GPU ms", ".2f"), ("peak_mib", "peak MiB", ".0f")]
    library_names = ["spconv", "sparsevox"]
    header = [f"{library_name}, {label}" for _, label, _ in metrics for library_name in library_names]
    rows = []
    for result in results:
        measurements = section.get_measurements(result)
        cells = [
            format_number(getattr(measurements.get(library_name), metric, None), format_spec)
            for metric, _, format_spec in metrics
            for library_name in library_names
        ]
        error = format_number(result.relative_errors.get(section.mode), ".1e")
        rows.append([result.workload, f"{result.voxel_count:,}", *cells, error])
    return f"## {section.title}\n\n" + format_table(["Workload", "Voxels", *header, "Relative error"], rows)


def format_speedup_range(section: Section, results: list[Result], metric: str) -> str:
    """Returns the range of spconv's `metric` divided by sparsevox's, over the `results` that have both."""
    speedups = []
    for measurements in map(section.get_measurements, results):
        baseline, actual = (getattr(measurements.get(name), metric, None) for name in ("spconv", "sparsevox"))
        if baseline and actual:
            speedups.append(baseline / actual)
    if not speedups:
        return ""
    minimum, maximum = f"{min(speedups):.1f}", f"{max(speedups):.1f}"
    return minimum if minimum == maximum else f"{minimum} to {maximum}"


def format_report(results: list[Result]) -> str:
    """Returns a table for each section that has results, and a summary of the speedups if spconv was measured."""
    tables, summary_rows = [], []
    for section in SECTIONS:
        if section_results := [result for result in results if result.device == section.device]:
            tables.append(format_section(section, section_results))
            speedups = [format_speedup_range(section, section_results, metric) for metric in ("wall_ms", "gpu_ms")]
            if any(speedups):
                summary_rows.append([section.title, *speedups])
    if summary_rows:
        tables.append("## Speedup over spconv\n\n" + format_table(["", "Wall time", "GPU time"], summary_rows))
    return "\n\n".join(tables)
