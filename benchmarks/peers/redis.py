"""The system's Redis, with an append-only file."""

import subprocess
from pathlib import Path

from .server import HOST, Server, find_program


def version() -> str:
    banner = subprocess.check_output([find_program("redis-server"), "--version"], text=True)
    return banner.partition("v=")[2].split()[0]


class RedisServer(Server):
    """Syncs every second, which is its default, or before each reply."""

    def __init__(self, folder: Path, *, syncing: bool) -> None:
        super().__init__(folder)
        self._options = {
            "bind": HOST,
            "port": str(self.port),
            "dir": str(self.data),
            "appendonly": "yes",
            "appendfsync": "always" if syncing else "everysec",
            # Snapshots and rewrites fork a child that would run on into another system's turn.
            "save": "",
            "auto-aof-rewrite-percentage": "0",
        }

    def prepare(self) -> list[str]:
        self.data.mkdir(exist_ok=True)
        flags = [word for name, value in self._options.items() for word in (f"--{name}", value)]
        return [find_program("redis-server"), *flags]

    def is_ready(self) -> bool:
        return b"Ready to accept connections" in self.log.read_bytes()
