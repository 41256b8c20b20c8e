"""BLE indoor positioning from anchors' RSSI reports. docs/python.md documents the API."""

lazy from blepos.api import (
    Dwell,
    Event,
    History,
    Model,
    Position,
    Reading,
    Tracker,
    TrainingResult,
    Visit,
    Whereabouts,
    ZoneChange,
    load_model,
    save_model,
    train_model,
)
lazy from blepos.errors import InputError

__all__ = [
    "Dwell",
    "Event",
    "History",
    "InputError",
    "Model",
    "Position",
    "Reading",
    "Tracker",
    "TrainingResult",
    "Visit",
    "Whereabouts",
    "ZoneChange",
    "load_model",
    "save_model",
    "train_model",
]


def __dir__() -> list[str]:
    return __all__
