"""Loading of tasks and corpora from the file formats and dataset layouts in common use."""
