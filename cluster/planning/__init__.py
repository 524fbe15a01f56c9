"""Turns a config into a validated plan: models, GPU placement and engine settings."""
