"""One module or folder for each subcommand. Each makes its own tasks, and returns a report."""
