"""What every layer uses: errors, files, agreement among processes, pytrees and seeds."""
