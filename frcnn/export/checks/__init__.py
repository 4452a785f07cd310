"""What an export or an engine must pass before it is written."""
