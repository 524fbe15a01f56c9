"""The driver side of training: the loop, the learner group, weight synchronization and checkpoints."""
