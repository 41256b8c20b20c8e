"""A small private file that the service keeps beside its configuration, or else its model."""

import threading
from pathlib import Path

from blepos.errors import InputError
from blepos.logs import FaultState
from blepos.service.installation import Installation
from blepos.storage.saved_state import write_private_file


class SidecarFile:
    """The file `name_pattern`, with a worker's shard index for its `*`.

    `path` is None if there is no directory for it. `description` names its contents in `fault`.
    """

    def __init__(self, installation: Installation, name_pattern: str, description: str) -> None:
        config = installation.config
        sibling_path = installation.config_path or (Path(config.model) if config.model else None)
        name = name_pattern.replace("*", f"-{config.node.share}" if config.node else "")
        self.path = sibling_path and sibling_path.with_name(name)
        self.saved_data: bytes | None = None
        self.fault = FaultState(f"{description} file cannot be written")
        self._lock = threading.Lock()

    def save_if_changed(self, data: bytes) -> None:
        """Write `data`, or remove the file if it is empty. An error is reported in `fault`."""
        with self._lock:
            if not self.path or data == self.saved_data:
                return
            try:
                if data:
                    write_private_file(self.path, data)
                elif self.path.exists():
                    self.path.unlink()
            except (InputError, OSError) as error:
                self.fault.report_fault(str(error))
            else:
                self.fault.clear()
                self.saved_data = data
