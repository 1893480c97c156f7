"""What a config costs, worked out without running it."""
