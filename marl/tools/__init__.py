"""Tools, the typed functions that agents call, and the executor that runs them."""
