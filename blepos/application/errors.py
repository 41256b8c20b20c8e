"""The rejections that a caller handles by type. The web UI receives the type's name as `code`."""

from blepos.errors import InputError


class ConflictError(InputError):
    """The request is based on a state that has changed since the user saw it."""


class IncompatibleModelError(InputError):
    """The change is valid, but would make the active model incompatible with the site."""


class SurveyActiveError(InputError):
    """The request must wait until the active survey recording ends."""

    def __init__(self) -> None:
        super().__init__("a survey is being taken; finish that first")
