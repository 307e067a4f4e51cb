"""Ranks and sharding. Only this package knows DeepSpeed or FSDP2."""
