"""The manual and the examples, run as their readers would run them."""
