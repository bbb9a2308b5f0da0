"""The error that a user can mend."""


class StrataError(Exception):
    """Bad input or a missing resource. The message names the cause and the remedy, and is shown as it is."""
