"""`frcnn predict` over many inputs: tasks, output formats, resuming and Ray."""
