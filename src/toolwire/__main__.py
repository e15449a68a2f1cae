"""`python -m toolwire`."""

from toolwire.cli.app import main

main()
