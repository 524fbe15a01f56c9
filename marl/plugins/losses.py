"""The registry of the policy losses that `train.loss` selects. They need torch, so they are imported by path."""

LOSSES = {
    "ppo": "learners.losses.ppo:compute_loss",
    "gspo": "learners.losses.gspo:compute_loss",
    "cispo": "learners.losses.cispo:compute_loss",
}
