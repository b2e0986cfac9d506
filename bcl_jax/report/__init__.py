"""Results as tables. Nothing here trains."""
