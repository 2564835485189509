"""`make fuzz`: runs atheris over each target for a bounded time.

An input that fails is written to `findings/`, where the test suite replays it from then on.
"""

import argparse
import logging
import subprocess
import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(
    include=["tailrace_protocol", "tailrace_storage", "tailrace_broker"]
):
    from tests.fuzz.targets import TARGETS

FINDINGS = Path(__file__).parent / "findings"
CORPUS = Path("build/fuzz")


def fuzz(name, seconds):
    """Does not return."""
    target, seeds = TARGETS[name]
    corpus = CORPUS / name
    corpus.mkdir(parents=True, exist_ok=True)
    FINDINGS.mkdir(exist_ok=True)
    for number, seed in enumerate(seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
    logging.disable()
    flags = [f"-max_total_time={seconds}", "-max_len=4096", "-timeout=20", "-rss_limit_mb=1024"]
    flags += ["-verbosity=0", "-print_final_stats=1", f"-artifact_prefix={FINDINGS}/{name}-"]
    atheris.Setup([name, str(corpus), *flags], lambda data: target(data) and None)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(prog="make fuzz ARGS=", description=__doc__)
    parser.add_argument("--seconds", type=int, default=60, help="for each target")
    parser.add_argument("--target", choices=TARGETS)
    args = parser.parse_args()
    if args.target:
        fuzz(args.target, args.seconds)
    failed = []
    for name in TARGETS:
        command = [
            sys.executable,
            "-m",
            "tests.fuzz",
            "--target",
            name,
            f"--seconds={args.seconds}",
        ]
        run = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if run.returncode:
            failed.append(name)
            print(f"{name}: FAILED\n{run.stdout[-4000:]}{run.stderr[-1000:]}")
        else:
            count = run.stderr.partition("number_of_executed_units:")[2].split()[0]
            print(f"{name}: nothing found in {int(count):,} inputs", flush=True)
    return bool(failed)


sys.exit(main())
