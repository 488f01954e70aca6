"""The built-in tools, and the sources that they read."""
