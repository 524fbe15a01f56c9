"""The built-in workflows. They use only the `marl.Team` API that is available to any workflow."""
