"""The `bisect` engine, which splits the input box."""
