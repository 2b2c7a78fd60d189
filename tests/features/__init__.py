"""One feature a file, followed from the client through the store to the worker."""
