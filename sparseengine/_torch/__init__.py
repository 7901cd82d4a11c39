"""What the package needs of torch beyond tensors: tracing, operators, and its private names."""
