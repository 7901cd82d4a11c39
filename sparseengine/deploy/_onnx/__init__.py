"""Records a model with its work on coordinates, and writes it as ONNX. Needs the onnx extra."""
