"""ONNX graphs: reading and running them, and rebuilding them as networks."""
