"""Runtime selection, the ONNX Runtime, torch and TensorRT backends, and the export cache."""
