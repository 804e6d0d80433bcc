"""The loop that every family runs: working rows, a solver, and better working rows."""
