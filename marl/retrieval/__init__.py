"""Passage retrieval for the `search` tool: BM25, dense, hybrid and remote."""
