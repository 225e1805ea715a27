"""Episodes of several turns, with tools and simulated users, on top of the engine interface."""
