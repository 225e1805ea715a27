"""Sampling engines and the bridge that gives them the actor's weights. Internal."""
