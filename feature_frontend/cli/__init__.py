"""The command line. A module's name is its subcommand's name."""
