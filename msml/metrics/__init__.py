"""Similarities, error rates, thresholds and intervals, on arrays."""
