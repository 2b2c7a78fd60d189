"""What holds when processes, connections and databases fail."""
