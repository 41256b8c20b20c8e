"""The exception type for errors that are shown to users."""


class InputError(Exception):
    """A file, option, port or broker is invalid. The message gives the cause and the remedy."""
