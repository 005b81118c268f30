"""What each part of the method buys, on real faces: python -m benchmarks.accuracy."""
