"""What workflows do to jobs: suspending, resuming, signalling, undoing and completing them."""
