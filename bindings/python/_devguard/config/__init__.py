"""Settings, and the parts of devguard that are compiled for the installed torch."""
