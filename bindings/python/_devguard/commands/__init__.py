"""The `devguard` command."""
