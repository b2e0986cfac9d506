"""Config → checked plan → training → results. A ConfigDict goes no deeper than this package."""
