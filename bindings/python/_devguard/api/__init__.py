"""The scopes and `where()` of the public package."""
