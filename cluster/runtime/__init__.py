"""The Ray runtime: connection, actor creation, supervision and autoscaling."""
