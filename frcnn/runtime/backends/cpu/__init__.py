"""The backend for networks that run in host memory, and the libraries that run them."""
