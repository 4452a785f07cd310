"""The GPU plumbing that every GPU backend shares: streams, buffers, the kernel and graphs."""
