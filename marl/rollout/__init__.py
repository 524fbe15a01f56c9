"""Running a workflow on a task and scoring the resulting episodes."""
