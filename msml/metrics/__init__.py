"""Error rates, thresholds and intervals, on arrays."""
