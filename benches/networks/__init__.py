"""Benchmarks complete networks in sparsevox and spconv. Run `python -m benches.networks --help` in the repository."""
