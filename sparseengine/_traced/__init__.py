"""What `torch.compile` and `torch.export` see: registered operators on plain tensors."""
