"""Runs the Dockerfile's instructions and command in a directory, with no container engine."""

import json
import os
import re
import shutil
import subprocess

from tests.support import ROOT, wait_until
from tests.web.harness import WebHarness

EXCLUDED_ENVIRONMENT_VARIABLES = "SUPERVISOR_TOKEN", "PYTHONPATH"


def read_dockerfile_instructions():
    lines = (ROOT / "Dockerfile").read_text().replace("\\\n", " ").splitlines()
    return [line.split(maxsplit=1) for line in lines if line and not line.startswith("#")]


def test_image_builds_and_serves_web_ui_with_token(tmp_path):
    environment = {
        key: value for key, value in os.environ.items() if key not in EXCLUDED_ENVIRONMENT_VARIABLES
    }
    for instruction, raw_arguments in read_dockerfile_instructions():
        arguments = re.sub(r"(?<![\w.])/(src|opt|config)\b", rf"{tmp_path}/\1", raw_arguments)
        if instruction == "COPY":
            *sources, target = arguments.split()
            for source in (ROOT / name for name in sources):
                os.makedirs(target, exist_ok=True)  # noqa: PTH103
                if source.is_dir():
                    shutil.copytree(source, target, dirs_exist_ok=True)
                else:
                    shutil.copy(source, target)
        elif instruction == "RUN":
            subprocess.run(arguments, shell=True, check=True, env=environment, cwd=tmp_path)
        elif instruction == "ENV":
            name, _, value = arguments.partition("=")
            environment[name] = os.path.expandvars(value)
        elif instruction == "CMD":
            command = json.loads(arguments)
        else:
            assert instruction in ("FROM", "WORKDIR", "EXPOSE")

    assert shutil.which(command[0], path=environment["PATH"]).startswith(f"{tmp_path}/opt/")
    with WebHarness(tmp_path) as web_harness:
        web_harness.start_broker()
        config = 'readings = {}\nweb.token_file = "web.token"'  # as on a non-loopback address
        (web_harness.working_directory / "blepos.toml").write_text(config)
        path_and_address_options = (
            "--folder",
            web_harness.working_directory,
            "--web",
            f"127.0.0.1:{web_harness.web_port}",
        )
        process = web_harness.start_process(
            *command, *path_and_address_options, "--mqtt", web_harness.url, env=environment, cwd="/"
        )
        wait_until(
            lambda: (
                "serving the page" in web_harness.read_log()
                and web_harness.get_payloads("blepos/status")
            )
        )
        assert web_harness.get_http_status("GET", "/static/main.js") == 200
        assert web_harness.get_http_status("GET", "/api/stream") == 401
        web_harness.token = (web_harness.working_directory / "web.token").read_text().strip()
        assert web_harness.get_state()["editable"]
        process.terminate()
        assert process.wait(30) == 0
