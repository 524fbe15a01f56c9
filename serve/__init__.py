"""The HTTP API (`api`), the Ray Serve application behind it (`deployment`), the run viewer and their web pages."""
