"""Times onnx2jax beside other runtimes. Run `python -m benchmarks --help`."""
