"""What every layer uses: errors, files, pytrees, seeds, and the formats of results and curves."""
