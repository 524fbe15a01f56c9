"""The HTTP API: routes, schemas, middleware, and the dispatch of requests to a deployed version."""
