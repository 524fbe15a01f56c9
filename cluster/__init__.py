"""Places the actors and the learner on a Ray cluster, and runs training and evaluation from the driver."""

import os

# Under `uv run`, Ray would build a separate virtual environment for every worker. Ray reads this variable on import.
os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
