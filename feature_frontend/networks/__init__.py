"""PyTorch networks and their ONNX export. Inference does not import this package."""
