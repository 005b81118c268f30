"""The ways to run a model: onnxruntime, PyTorch, bfloat16 and CUDA."""
