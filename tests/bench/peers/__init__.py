"""Other job queues, each in its fastest setting, and each checked to have done its jobs."""
