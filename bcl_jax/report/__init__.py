"""Results as tables and figures. Nothing here trains."""
