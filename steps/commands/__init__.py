"""The subcommands of the `bitkiln` command."""
