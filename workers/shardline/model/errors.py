"""The error for a model that cannot be served."""


class ModelError(Exception):
    """Its message is whole: it names the file and the cause, and is shown as it is."""
