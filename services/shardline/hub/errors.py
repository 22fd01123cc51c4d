"""The error of this package."""


class HubError(Exception):
    """A model cannot be fetched or converted. The message is whole, and meant for the user."""
