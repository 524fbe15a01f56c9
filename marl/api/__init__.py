"""The Python function behind each command. Ray and torch are imported only by the calls that need them."""
