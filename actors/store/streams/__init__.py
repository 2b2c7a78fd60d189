"""Jobs' streams: their rules, and the operations that write and read them."""
