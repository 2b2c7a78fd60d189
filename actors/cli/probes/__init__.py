"""What `actors worker --listen` tells of its workers' health."""
