"""Rewrites of an ONNX graph that may be needed as it loads, and so cannot use torch."""
