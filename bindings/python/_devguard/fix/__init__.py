"""`devguard fix`: tries each hint's edits on the program, and keeps those that hold."""
