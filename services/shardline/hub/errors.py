"""The errors of this package."""


class HubError(Exception):
    """A model cannot be fetched or converted. The message is whole, and meant for the user."""


class Unreachable(HubError):
    """The cache may stand in for the hub. The message is only the reason, as a clause."""
