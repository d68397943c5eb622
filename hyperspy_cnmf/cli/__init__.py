"""The command line. HyperSpy is imported only after the arguments are validated."""
