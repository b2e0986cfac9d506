"""A config → a recipe and a stream → results. A ConfigDict goes no deeper than this package."""
