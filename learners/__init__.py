"""The learner: sequence packing, attention, losses, FSDP, checkpoints and weight publishing."""
