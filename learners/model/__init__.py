"""The learner's networks: the sharded language model, its attention kernels and LM head, adapters and value heads."""
