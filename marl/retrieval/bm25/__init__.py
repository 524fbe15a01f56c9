"""BM25 search over a memory-mapped inverted index."""
