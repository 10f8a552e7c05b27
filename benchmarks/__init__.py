"""Speed, as ratios against the peer: `python -m benchmarks`."""
