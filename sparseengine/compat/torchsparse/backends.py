"""Tuning hints. Programs assign to them, and they have no effect."""

__all__ = ["allow_fp16", "allow_tf32", "benchmark", "device_capability", "hash_rsv_ratio", "init"]

benchmark = allow_tf32 = allow_fp16 = False
device_capability = 0
hash_rsv_ratio = 2


def init() -> None:
    """There is nothing to set up."""
