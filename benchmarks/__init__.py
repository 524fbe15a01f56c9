"""Run each as `python -m benchmarks.<name>`. docs/performance.md gives the figures and the method."""
