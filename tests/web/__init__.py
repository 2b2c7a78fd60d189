"""The web page: over plain HTTP, and in Chromium under each host."""
