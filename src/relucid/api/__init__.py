"""The typed functions behind the public names in `relucid`."""
