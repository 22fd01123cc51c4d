"""The error of this package."""


class ClusterError(Exception):
    """Its message is whole."""
