"""`marl view`: a local, read-only web viewer of run directories. It imports neither Ray nor torch."""
