"""Runs environments of the `verifiers` library, which is the extra of that name."""
