"""The HTTP server behind `team.get_endpoint`, and the three model APIs that it speaks."""
