"""Benchmarks of every user-facing operation on simulated input, at typical and tenfold size.

    pip install '.[bench]'
    python -m tools.benchmarks.run [PART ...] [--beside CHECKOUT]

Requires mosquitto, its clients, Chromium, and an otherwise idle machine.
"""

import argparse
from importlib import import_module
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

from tools.benchmarks.commands import TARGET_CHECKOUT, Checkout

BENCHMARKS_BY_MODULE = {
    "peers": ["peers"],
    "files": ["start", "replay", "python"],
    "service": ["service", "receivers"],
    "web_ui": ["page"],
    "gateways": ["gateways"],
    "training": ["train", "methods", "sizes", "alone", "large"],
    "evaluation": ["reading", "zones"],
    "history": ["history"],
    "unlabelled": ["daily"],
    "labelling": ["household"],
    "zones": ["rooms", "rooms_learning"],
}


def main() -> None:
    parts = {part: module for module, parts in BENCHMARKS_BY_MODULE.items() for part in parts}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--beside", type=Path, help="also time this checkout, by its .venv")
    options = parser.parse_args()
    chosen, versions = options.parts or parts, {"": Checkout()}
    if other_checkout := options.beside:
        python, model = (
            other_checkout / ".venv/bin/python",
            other_checkout / "models/demo/demo.model",
        )
        versions[f" ({other_checkout})"] = Checkout(str(python.absolute()), model.absolute())
    if unknown := set(chosen) - set(parts):
        parser.error(f"there is no part {unknown.pop()!r}")
    for part, (name, version) in product(chosen, versions.items()):
        print(part + name, flush=True)
        TARGET_CHECKOUT.python, TARGET_CHECKOUT.demo_model = version.python, version.demo_model
        with TemporaryDirectory() as work_directory:
            getattr(import_module(f"tools.benchmarks.{parts[part]}"), f"benchmark_{part}")(
                Path(work_directory)
            )


if __name__ == "__main__":
    main()
