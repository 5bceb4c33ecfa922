"""Writing small ONNX files, and judging them by ONNX Runtime."""
