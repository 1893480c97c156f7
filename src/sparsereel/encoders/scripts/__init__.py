"""Programs for the interpreter that has torch. It may be older than ours, and need not have sparsereel."""
