"""Running one attempt, and the places where a handler can run."""
