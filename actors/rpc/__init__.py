"""Calls between actors: request batching, replica selection and error transport."""
