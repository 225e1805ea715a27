"""The exception with which a tool blames the model. This is its public place."""


class BadCall(Exception):
    """Raise this from a tool when the model's arguments are at fault. It never counts towards an outage."""
