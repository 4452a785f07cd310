"""Measurements against other ways of running the same model."""
