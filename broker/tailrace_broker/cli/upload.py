"""The work of `produce`: reads chunks, sends their lines, and accounts for every record."""

import argparse
import os
from collections.abc import Sequence
from itertools import repeat
from typing import TYPE_CHECKING

import trio

import tailrace
from tailrace_protocol.records import Headers

from .errors import CommandError, describe_os_error
from .json_lines import parse_record
from .lines import BadLine, LineSplitter
from .progress import Progress
from .signals import until_signal
from .streams import file_size, read_some
from .terminal import counted, say

if TYPE_CHECKING:
    Producer = tailrace.Producer[bytes, bytes]

_JSON_GROWTH = 6  # One byte can take six in JSON, as \u0000 does.


async def upload(client: tailrace.Client, source: int, args: argparse.Namespace) -> int:
    """Send the lines of the file descriptor `source`, and return the exit code."""
    failures: list[tailrace.DeliveryError] = []
    reading = trio.CancelScope()

    def on_error(error: tailrace.DeliveryError) -> None:
        failures.append(error)
        reading.cancel()

    needs_keys = await _is_compacted(client, args.topic)
    problem = None
    with Progress(f"Producing to {args.topic}", enabled=not os.isatty(source)) as progress:
        async with client.producer(on_error=on_error) as producer:
            sender = _LineSender(producer, args, needs_keys)
            with until_signal(reading.cancel) as interruption, reading:
                try:
                    await _read(source, sender, progress, args)
                except BadLine as error:
                    problem = f"line {sender.lines + 1}: {error}"
                except OSError as error:
                    problem = f"cannot read the input: {describe_os_error(error)}"
                except tailrace.TailraceError as error:
                    problem = str(error)
            await producer.flush()

    if failures:
        raise CommandError(f"{failures[0]} ({_account(sender, failures)})")
    if problem:
        raise CommandError(f"{problem} ({counted(sender.records, 'record')} stored before it)")
    stopped = f"Stopped after line {sender.lines}. " if interruption.exit_code else ""
    say(f"{stopped}Stored {counted(sender.records, 'record')} in {args.topic}.")
    return interruption.exit_code


async def _is_compacted(client: tailrace.Client, name: str) -> bool:
    try:
        topic = await client.describe_topic(name)
    except tailrace.UnknownTopic:
        return False
    return any(s.name == "cleanup" and "compact" in s.value for s in topic.settings)


async def _read(
    source: int, sender: "_LineSender", progress: Progress, args: argparse.Namespace
) -> None:
    total_bytes = file_size(source)
    if os.isatty(source):
        say("Type one record on each line. Ctrl-D ends.")
    splitter = LineSplitter(sender.max_line_bytes, verbatim=args.verbatim)
    read_bytes = 0
    while True:
        chunk = await read_some(source)
        with trio.CancelScope(shield=True):  # A send cut short would spoil the count.
            await sender.send(splitter.feed(chunk))
        splitter.check()
        if not chunk:
            return
        read_bytes += len(chunk)
        progress.update(read_bytes, total_bytes, counted(sender.records, "record"))


def _account(sender: "_LineSender", failures: list[tailrace.DeliveryError]) -> str:
    outcomes = [record.outcome for error in failures for record in error.records]
    unknown = outcomes.count("unknown")
    return (
        f"of the {counted(sender.records, 'record')} up to line {sender.lines}: "
        f"{sender.records - len(outcomes):,} stored, {len(outcomes) - unknown:,} not stored, "
        f"{unknown:,} unknown"
    )


class _LineSender:
    """Sends lines up to the first bad one. `lines` and `records` count what came before it."""

    def __init__(self, producer: "Producer", args: argparse.Namespace, needs_keys: bool) -> None:
        self.lines = 0
        self.records = 0
        self._producer = producer
        self._args = args
        self._needs_keys = needs_keys
        self.max_line_bytes = producer.max_record_bytes * _JSON_GROWTH

    async def send(self, lines: list[bytes]) -> None:
        if not lines:
            return
        if self._args.format == "json":
            await self._send_json(lines)
        elif not await self._send_raw(lines):
            await self._send_raw_with_care(lines)

    async def _send_raw(self, lines: list[bytes]) -> bool:
        """Send all with no Python loop. False, with nothing sent, if a line needs a closer look."""
        keys: Sequence[bytes] | None = None
        values: Sequence[bytes] = lines
        if separator := self._args.key_separator:
            keys, found, values = zip(*map(bytes.partition, lines, repeat(separator)), strict=True)
            if not all(found):
                return False
        elif self._needs_keys:
            return False
        try:
            await self._producer.send_batch(
                self._args.topic, values, keys=keys, partition=self._args.partition
            )
        except (ValueError, tailrace.DeliveryError):
            return False
        self.lines += len(lines)
        self.records += len(lines)
        return True

    async def _send_raw_with_care(self, lines: list[bytes]) -> None:
        separator = self._args.key_separator
        for line in lines:
            if not separator:
                await self._send_one(line, None)
            elif separator in line:
                key, _, value = line.partition(separator)
                await self._send_one(value, key)
            elif line.strip():
                raise BadLine(
                    f"no {os.fsdecode(separator)!r} parts a key from a value; "
                    "mend the line, or change --key-separator"
                )
            self.lines += 1

    async def _send_json(self, lines: list[bytes]) -> None:
        for line in lines:
            if line.strip():
                await self._send_one(*parse_record(line))
            self.lines += 1

    async def _send_one(
        self,
        value: bytes | None,
        key: bytes | None,
        headers: Headers = (),
        timestamp: int | None = None,
        partition: int | None = None,
    ) -> None:
        if key is None and self._needs_keys:
            raise BadLine(
                f"topic {self._args.topic} is compacted, so a record needs a key; "
                'give --key-separator, or a "key" with --format json'
            )
        if not self._args.keep_partitions:
            partition = self._args.partition
        try:
            await self._producer.send(
                self._args.topic,
                value,
                key=key,
                headers=headers,
                timestamp=timestamp,
                partition=partition,
            )
        except (ValueError, tailrace.DeliveryError) as error:
            raise BadLine(str(error)) from None
        self.records += 1
