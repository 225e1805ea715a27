"""Where metrics go. Internal."""
