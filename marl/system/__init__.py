"""Operating system and runtime utilities: files, CPUs, logs and event loops."""
