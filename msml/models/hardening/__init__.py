"""The parts that harden a trained backbone without changing it: the design called `features`."""
