"""The modules of OpenPCDet that need a CUDA compiler. Its own Python runs as it is.

Like the originals, the functions write into tensors that the caller has made, and record no graph:
OpenPCDet's autograd functions call the gradients by name.
"""

__all__: list[str] = []
