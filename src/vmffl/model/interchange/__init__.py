"""Other formats of a model: ONNX in and out, and other projects' checkpoints."""
