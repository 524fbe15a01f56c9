"""The inference engine that runs a transformers model directly. It is the default on CPUs."""
