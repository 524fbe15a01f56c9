"""HTTP requests, retries and rate limits for calls to external services."""
