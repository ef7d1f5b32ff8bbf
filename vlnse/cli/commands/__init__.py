"""One module for each `vlnse` command. Each parses options and calls the library."""
