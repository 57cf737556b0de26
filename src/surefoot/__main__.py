"""`python -m surefoot`."""

from surefoot.cli import run

run()
