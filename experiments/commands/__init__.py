"""One module per command. Each has `configure(parser)` and `run(arguments)`."""
