"""The Ray actors that generate rollouts: inference engines, rollout workers, tool workers and weight caches."""
