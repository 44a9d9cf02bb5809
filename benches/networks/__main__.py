"""Benchmarks SECOND, CenterPoint and a 34-layer U-Net in sparsevox, and in spconv if it is installed.

Prints Markdown tables. The exit status is 1 if a library raises an exception or the libraries' outputs differ.
"""

import argparse
import json
import sys
from dataclasses import asdict
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch

import sparsevox
from sparsevox.points import Floats

from .datasets import DATASETS
from .report import format_report
from .runner import Result, run_workloads
from .simulation import simulate_scan
from .variants import COMPARISONS
from .workloads import WORKLOADS, build_frames


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benches.networks", description=__doc__)
    parser.add_argument(
        "--scan",
        action="append",
        default=[],
        metavar="[DATASET=]FILE",
        help=f"a point cloud, in meters with z up, for one dataset's grid ({', '.join(DATASETS)}) or for all; "
        "repeatable (default: simulated scans)",
    )
    parser.add_argument("--columns", type=int, help="the number of float32 values per point in a raw .bin file")
    parser.add_argument(
        "--workloads",
        nargs="+",
        choices=WORKLOADS,
        default=list(WORKLOADS),
        metavar="NAME",
        help=f"network, dataset and batch size: {', '.join(WORKLOADS)} (default: all)",
    )
    parser.add_argument(
        "--devices",
        nargs="+",
        choices=["cuda", "cpu"],
        default=["cuda" if torch.cuda.is_available() else "cpu"],
        help="the CPU measures only eager inference, on OMP_NUM_THREADS threads (default: cuda if available)",
    )
    parser.add_argument(
        "--compare",
        choices=COMPARISONS,
        help="instead of the libraries, compare sparsevox's precisions, or its APIs on the U-Nets",
    )
    parser.add_argument("--no-spconv", action="store_true", help="measure only sparsevox")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here, after each workload")
    return parser


def parse_scan_paths(specifications: list[str]) -> dict[str, str]:
    """Maps dataset names to paths. `DATASET=FILE` takes precedence over a `FILE` for all datasets."""
    default_paths, dataset_paths = {}, {}
    for specification in specifications:
        dataset_name, separator, path = specification.partition("=")
        if not separator or Path(specification).exists():
            default_paths = dict.fromkeys(DATASETS, specification)
        elif dataset_name in DATASETS:
            dataset_paths[dataset_name] = path
        else:
            raise ValueError(f"--scan: expected a dataset in {list(DATASETS)}, got {dataset_name!r}")
    return default_paths | dataset_paths


def load_scan(dataset_name: str, path: str | None, column_count: int | None) -> Floats:
    if path is None:
        return simulate_scan(DATASETS[dataset_name].scanner)
    return sparsevox.read_points(path, None if path.endswith(".pcd.bin") else column_count)


def describe_environment(library_names: list[str], devices: list[str]) -> dict[str, str]:
    environment = {name: str(import_module(name).__version__) for name in [*library_names, "torch"]}
    if "cuda" in devices:
        environment["GPU"] = torch.cuda.get_device_name()
    return environment | {"CPU threads": str(torch.get_num_threads())}


def main() -> None:
    parser = build_parser()
    arguments = parser.parse_args()
    if "cuda" in arguments.devices and not torch.cuda.is_available():
        parser.error("--devices: cuda is not available in torch")
    dataset_names = dict.fromkeys(WORKLOADS[name].dataset_name for name in arguments.workloads)
    try:
        paths = parse_scan_paths(arguments.scan)
        scans = {name: load_scan(name, paths.get(name), arguments.columns) for name in dataset_names}
        frames = {
            name: build_frames(WORKLOADS[name], scans[WORKLOADS[name].dataset_name]) for name in arguments.workloads
        }
    except (OSError, ValueError) as error:
        parser.error(str(error))

    has_spconv = not (arguments.no_spconv or arguments.compare) and find_spec("spconv")
    library_names = ["sparsevox", "spconv"] if has_spconv else ["sparsevox"]
    environment = describe_environment(library_names, arguments.devices)
    environment |= {f"{name} scan": paths.get(name, "simulated") for name in dataset_names}
    print(*(f"- {key}: {value}" for key, value in environment.items()), sep="\n", end="\n\n", flush=True)

    if arguments.compare:
        print(*(COMPARISONS[arguments.compare](frames, device) for device in arguments.devices), sep="\n\n")
        return

    results: list[Result] = []
    for device in arguments.devices:
        for result in run_workloads(frames, library_names, device):
            results.append(result)
            if arguments.json:
                document = {"environment": environment, "results": list(map(asdict, results))}
                arguments.json.write_text(json.dumps(document, indent=2) + "\n")
    print(format_report(results), flush=True)
    failures = [f"{each.workload} on {each.device}: {failure}" for each in results for failure in each.failures]
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
