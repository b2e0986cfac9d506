"""Sources give a `Dataset`; streams cut it into tasks."""
