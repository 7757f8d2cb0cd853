"""One small adapter for each library beyond torch. None loads before its library has."""
