"""Speed and accuracy measurements. `python -m benchmarks` runs the speed ones."""
