"""Runs a simulator and the service on a thread of the test process, so both can be inspected."""

import asyncio
import threading
import time
from concurrent.futures import Future

from blepos.cli.components import create_daemon
from blepos.service.installation import Installation
from blepos.service.mqtt.embedded_broker import reserve_port
from blepos.sim.terminal import serve_simulator
from blepos.storage.config import Config, MqttConfig
from blepos.storage.config import Serial as SerialReceiver
from tests.support import wait_until

# Tests may run as root, which bypasses permission checks. Code after this snippet runs as nobody.
DROP_PRIVILEGES_SCRIPT = "import os; os.setgroups({groups}); os.setgid(65534); os.setuid(65534)\n"


class RigHarness:
    """An event loop on a background thread, with a simulated rig at `serial_link`."""

    def __init__(self, serial_link):
        self.serial_link, self.broadcasts, self._tasks = serial_link, [], []
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever)
        self._thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        async def cancel_tasks():
            for task in self._tasks:
                task.cancel()
            return await asyncio.gather(*self._tasks, return_exceptions=True)

        results = self.run_coroutine(cancel_tasks())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        assert all(isinstance(result, asyncio.CancelledError) for result in results), results

    def run_coroutine(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(40)

    def start_task(self, coroutine):
        task_future = Future()
        self._loop.call_soon_threadsafe(
            lambda: task_future.set_result(self._loop.create_task(coroutine))
        )
        self._tasks.append(task_future.result(10))

    def start_simulator(self, simulator):
        """Start `simulator`, recording each broadcast's time and command name in `broadcasts`."""
        self.simulator, self.anchors = simulator, list(simulator.anchors.values())
        original_handler = self.anchors[-1].execute_command

        def record_command(command, now_s):
            self.broadcasts.append((now_s, command.name))
            original_handler(command, now_s)

        self.anchors[-1].execute_command = record_command
        self.start_task(serve_simulator(simulator, self.serial_link, time.time() - simulator.now_s))
        wait_until(self.serial_link.exists)

    def start_service(self, serial=None, **settings):
        settings.setdefault("mqtt", MqttConfig(f"mqtt://127.0.0.1:{reserve_port()}"))
        serial = [SerialReceiver(str(self.serial_link), **serial or {})]
        self.daemon = create_daemon(Installation(lambda: Config(serial=serial, **settings)))
        self.start_task(self.daemon.serve())
        wait_until(self.daemon.inputs.coordinators[0].opened.is_set)
        return self.daemon

    def get_command_names(self):
        return [name for _, name in self.broadcasts]

    def get_filter_addresses(self):
        return {anchor.filter_address if anchor.filter_on else None for anchor in self.anchors}

    def are_clocks_synchronised(self):
        clocks_ms = [anchor.read_clock_ms(self.simulator.now_s) for anchor in self.anchors]
        return max(clocks_ms) - min(clocks_ms) < 10
