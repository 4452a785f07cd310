"""The steps that turn our model into an ONNX graph, and that graph into a faster one."""
