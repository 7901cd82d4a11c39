"""What `classify` does before the network, in standard ONNX. Needs the onnx extra."""
