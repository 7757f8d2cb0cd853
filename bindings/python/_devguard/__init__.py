"""devguard's implementation. Unlike `devguard`, importing this package arms nothing."""
