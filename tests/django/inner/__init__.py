"""Files for a copy of the example project. Its own pytest runs the checks_*.py."""
