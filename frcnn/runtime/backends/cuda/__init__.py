"""The backend for networks on a GPU: its streams, buffers, kernel and graphs, and its libraries."""
