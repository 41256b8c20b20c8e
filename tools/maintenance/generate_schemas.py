"""Generate the JSON Schema of every payload, and the OpenAPI description, from the structs.

python -m tools.maintenance.generate_schemas [DIRECTORY]
"""

import argparse
import json
from pathlib import Path

import msgspec

from blepos.core.people import PersonState
from blepos.core.records import Position
from blepos.receivers.forwarded import Batch
from blepos.receivers.motion import MotionMessage
from blepos.receivers.readings import TimedReading
from blepos.service.home_assistant.tag_state import TagState
from blepos.service.learning.questions import Question
from blepos.service.topics import AnchorHealth, Health, Occupancy, Response, ZoneEvent
from blepos.web.api_v1 import build_openapi_description

PAYLOADS: dict[str, tuple[object, str]] = {
    "position": (Position, "blepos/position/<tag> and blepos/last/<tag>"),
    "event": (ZoneEvent, "blepos/event/<tag>"),
    "person": (PersonState, "blepos/person/<name>"),
    "occupancy": (Occupancy, "blepos/occupancy/<zone>"),
    "health": (Health, "blepos/health and blepos/node/<name>/health"),
    "anchor": (AnchorHealth, "blepos/anchor/<id>"),
    "reading": (TimedReading | list[TimedReading], "blepos/reading"),
    "motion": (MotionMessage, "blepos/motion"),
    "question": (Question, "blepos/question"),
    "batch": (Batch, "blepos/reports/<share>"),
    "response": (Response, "blepos/response/<op>"),
    "home-assistant": (TagState, "blepos/home_assistant/<id>"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    default = Path(__file__).parents[2] / "docs/schemas"
    parser.add_argument("directory", nargs="?", type=Path, default=default)
    output_directory = parser.parse_args().directory
    output_directory.mkdir(exist_ok=True)
    for name, (payload_type, topics) in PAYLOADS.items():
        schema = {
            "$schema": "https://json-schema.org/draft/2020-12/schema",
            "title": f"The payload of {topics}",
            **msgspec.json.schema(payload_type),
        }
        (output_directory / f"{name}.json").write_text(json.dumps(schema, indent=2) + "\n")
    description = json.dumps(build_openapi_description(), indent=2)
    (output_directory / "openapi.json").write_text(description + "\n")


if __name__ == "__main__":
    main()
