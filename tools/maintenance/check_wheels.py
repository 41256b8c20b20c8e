"""Checks that a Raspberry Pi can install every dependency without a compiler.

    python -m tools.maintenance.check_wheels [--machine armv7l] [REQUIREMENT ...]

pip resolves pyproject.toml's dependencies, or the requirements given, from wheels alone. It needs
the package index, and installs nothing. pip judges environment markers by the Python that runs
it, so a dependency that only one version needs is seen only when this is run with that version.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from urllib.parse import unquote

PYTHONS = ("3.15",)  # the version that systemd/install.sh provides
GLIBC_MINOR = 36  # bookworm's, the older of the two


class ResolutionError(Exception):
    """pip found no set of wheels that fits."""


def read_dependencies() -> list[str]:
    with (Path(__file__).parents[2] / "pyproject.toml").open("rb") as file:
        return list(tomllib.load(file)["project"]["dependencies"])


def list_platform_tags(machine: str) -> list[str]:
    """Return every platform tag for `machine`, because pip does not infer older glibc tags."""
    glibcs = [f"manylinux_2_{minor}" for minor in range(GLIBC_MINOR, 16, -1)]
    return [f"{system}_{machine}" for system in (*glibcs, "manylinux2014", "linux")]


def resolve_wheels(requirements: list[str], machine: str, python: str) -> list[str]:
    """Return the file names of the wheels that pip would install for `requirements`."""
    with tempfile.TemporaryDirectory() as target:
        command = [sys.executable, "-m", "pip", "install", "--dry-run", "--ignore-installed"]
        command += ["--quiet", "--report=-", "--only-binary=:all:", f"--target={target}"]
        command += [f"--python-version={python}"]
        command += [f"--platform={platform}" for platform in list_platform_tags(machine)]
        pip = subprocess.run([*command, *requirements], capture_output=True, text=True)
    if pip.returncode:
        errors = [line for line in pip.stderr.splitlines() if line.startswith("ERROR")]
        raise ResolutionError("\n".join(errors) or pip.stderr)
    urls = (item["download_info"]["url"] for item in json.loads(pip.stdout)["install"])
    return sorted(unquote(url.rpartition("/")[2]) for url in urls)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("requirements", nargs="*", metavar="REQUIREMENT")
    parser.add_argument("--machine", default="aarch64", choices=("aarch64", "armv7l", "armv6l"))
    options = parser.parse_args()
    failed = False
    for python in PYTHONS:
        title = f"{options.machine}, Python {python}"
        try:
            wheels = resolve_wheels(
                options.requirements or read_dependencies(), options.machine, python
            )
        except ResolutionError as error:
            print(f"{title}: cannot be resolved\n{error}", file=sys.stderr)
            failed = True
            continue
        compiled = [wheel for wheel in wheels if not wheel.endswith("-any.whl")]
        print(f"{title}: {len(wheels) - len(compiled)} pure Python, {len(compiled)} compiled")
        for wheel in compiled:
            print(f"  {wheel}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
