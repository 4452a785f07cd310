"""`python -m frcnn`."""

from frcnn.cli import main

main(prog_name="frcnn")
