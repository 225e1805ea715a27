"""The run's folder, saving and resuming. Internal."""
