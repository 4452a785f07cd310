"""Measures detectors: agreement with each other, AP and latency. It needs no torch."""
