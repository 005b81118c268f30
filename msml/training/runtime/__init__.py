"""What a run runs on: processes, precision and compiling, and their faults."""
