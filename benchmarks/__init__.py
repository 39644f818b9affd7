"""Speed beside the peers: `python -m benchmarks [ROW_OR_TABLE ...]`."""
