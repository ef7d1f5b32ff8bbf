"""Lets `torchrun -m vlnse` and `python -m vlnse` start the command."""

from vlnse.cli import main

main()
