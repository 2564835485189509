"""`tailrace demo`, as a process."""

import re
import signal
import socket
import subprocess

from tests.support.daemon import TAILRACE, clean_environment, run_tailrace, wait_until
from tests.support.dashboard import DashboardClient


def test_the_demo_has_traffic_segments_and_lag_and_leaves_nothing_behind(tmp_path):
    environment = clean_environment(TMPDIR=str(tmp_path))
    with subprocess.Popen(
        [*TAILRACE, "demo"], stderr=subprocess.PIPE, text=True, env=environment
    ) as demo:
        try:
            web = DashboardClient(re.search(r"Open http://(\S+)/", demo.stderr.readline())[1])
            first = web.api("topic", topic="orders")
            assert all(len(partition["segments"]) > 1 for partition in first["partitions"])
            assert web.api("group", group="nightly-export")["summary"]["lag"] > 0
            wait_until(lambda: web.api("group", group="billing")["summary"]["members"] == 2)
            before = first["summary"]["offsets"]
            wait_until(lambda: web.api("topic", topic="orders")["summary"]["offsets"] > before)
            assert list(tmp_path.iterdir())
            demo.send_signal(signal.SIGINT)
            assert demo.wait(60) == 0
            assert demo.stderr.readlines()[-1].startswith("Ctrl-C stops it"), "and no warnings"
        finally:
            demo.kill()
    assert not list(tmp_path.iterdir())


def test_a_port_in_use_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run_tailrace("demo", "--dashboard", f"127.0.0.1:{taken.getsockname()[1]}")
    assert result.returncode == 1
    assert re.fullmatch(r"tailrace: .*the port is in use.*--dashboard\n", result.stderr)
