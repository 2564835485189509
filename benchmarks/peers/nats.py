"""NATS with JetStream, built by `go install`."""

import os
import subprocess
from pathlib import Path

from .server import CACHE, PeerError, Server, find_program

VERSION = "2.15.3"
_PROGRAM = CACHE / f"nats-{VERSION}" / "nats-server"


def program() -> Path:
    """The server's executable, which is built on first use."""
    if not _PROGRAM.exists():
        go = subprocess.run(
            [find_program("go"), "install", f"github.com/nats-io/nats-server/v2@v{VERSION}"],
            env={**os.environ, "GOBIN": str(_PROGRAM.parent)},
            capture_output=True,
            text=True,
        )
        if go.returncode:
            raise PeerError(f"Go could not build nats-server {VERSION}:\n{go.stderr[-2000:]}")
    return _PROGRAM


class NatsServer(Server):
    """Syncs every two minutes, which is its default, or before each acknowledgement."""

    def __init__(self, folder: Path, *, syncing: bool) -> None:
        super().__init__(folder)
        self._syncing = syncing

    def prepare(self) -> list[str]:
        sync = ", sync_interval: always" if self._syncing else ""
        config = self.folder / "nats.conf"
        config.write_text(
            f'listen: "{self.address}"\njetstream {{ store_dir: "{self.data}"{sync} }}\n'
        )
        return [str(program()), "--config", str(config)]

    def is_ready(self) -> bool:
        return b"Server is ready" in self.log.read_bytes()
