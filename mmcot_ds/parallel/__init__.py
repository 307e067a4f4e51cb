"""Ranks and sharding. No code outside this folder knows whether DeepSpeed or FSDP2 holds the weights."""
