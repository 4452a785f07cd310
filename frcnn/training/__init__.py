"""Trains the same model that is exported."""
