"""The README's commands and code, run as they are printed, but on free ports."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.daemon import clean_environment, wait_until
from tests.support.programs import require_program

ROOT = Path(__file__).parents[2]
BLOCKS = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def make(target, *words):
    """With this environment, taken as set up, in place of `.venv`."""
    stamps = [f"--old-file={sys.prefix}/.has-{extra}" for extra in ("kafka", "test")]
    return [require_program("make"), "-C", ROOT, *stamps, f"VENV={sys.prefix}", target, *words]


def test_the_first_screen_works(tmp_path):
    (_, first), (_, commands), (language, code) = BLOCKS
    assert (re.findall(r"^make (\w+)", first, re.MULTILINE), language) == (
        ["run", "test"],
        "python",
    )
    assert b"pytest" in subprocess.check_output(make("test", "--dry-run"))

    ready, log = tmp_path / "ready", tmp_path / "log"
    flags = [f"--{name}=127.0.0.1:0" for name in ("listen", "dashboard", "kafka")]
    flags += [f"--data-dir={tmp_path}/data", f"--ready-file={ready}"]
    with log.open("w") as output:
        daemon = subprocess.Popen(
            make("run", f"ARGS={' '.join(flags)}"),
            stderr=output,
            env=clean_environment(),
            start_new_session=True,
        )
    try:
        wait_until(lambda: ready.exists() or daemon.poll() is not None)
        addresses = json.loads(ready.read_text())
        path = f"{sys.prefix}/bin{os.pathsep}{os.environ['PATH']}"
        environment = clean_environment(PATH=path, TAILRACE_BROKER=addresses["native"])
        assert subprocess.check_output(["sh", "-ec", commands], env=environment) == b"hello\n"
        program = code.replace("127.0.0.1:7450", addresses["native"])
        printed = subprocess.check_output([sys.executable, "-c", program])
        assert printed == b"0 {'item': 'tea', 'count': 2}\n"
        assert all(address in log.read_text() for address in addresses.values())
    finally:
        os.killpg(daemon.pid, signal.SIGINT)
        daemon.wait()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    for target, anchor in links:
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
            assert anchor in anchors, f"{target}#{anchor}"
    assert page.name == "README.md" or f"docs/{page.name}" in PAGES[0].read_text()
