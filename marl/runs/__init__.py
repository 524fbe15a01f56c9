"""On-disk storage of training runs and exports."""
