"""Output for users: the console, text tables, plots and experiment trackers."""
