"""Loading and inspection of code that a config names by import path."""
