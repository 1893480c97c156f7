"""The `sparsereel` command: thin absl programs over the library."""
