"""Readers of file formats, and expansion of paths, globs and `hf://` URIs to local files."""
