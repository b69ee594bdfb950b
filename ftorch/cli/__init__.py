"""The `ftorch` command: one module for each subcommand."""
