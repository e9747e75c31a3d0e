"""The error that the command line shows as one line."""


class UserError(Exception):
    """Bad input. The message names the cause and says what to do."""


class MissingExtra(UserError):
    """An optional package is not installed."""
