"""One module per subcommand, each with a function called `command`."""
