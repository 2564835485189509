"""`tailrace serve`: runs the broker, with a flag for every setting."""

import argparse
import logging
import os
from pathlib import Path

import attrs

from ..settings import Settings, SettingsError, load_settings
from .errors import CommandError, UsageError
from .parser import Subparsers
from .progress import Progress
from .terminal import say


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser("serve", help="run the broker")
    parser.add_argument("--config", metavar="FILE.toml", type=Path)
    parser.add_argument("--ready-file", metavar="FILE", type=Path)
    for field in attrs.fields(Settings):
        flag = "--" + field.name.replace("_", "-")
        options = {}
        if field.name == "kafka":
            options = {"nargs": "?", "const": "127.0.0.1:9092"}
        elif isinstance(field.default, bool):
            options = {"nargs": "?", "const": "true"}
        parser.add_argument(flag, help=field.metadata["doc"].replace("%", "%%"), **options)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    import json

    from ..daemon import StartupError, serve

    flags = {
        name: value
        for name in attrs.fields_dict(Settings)
        if (value := getattr(args, name)) is not None
    }
    try:
        settings = load_settings(flags, os.environ, args.config)
    except SettingsError as error:
        raise UsageError(str(error)) from None
    logging.basicConfig(level=settings.log_level.upper())

    def on_ready(addresses: dict[str, str]) -> None:
        progress.clear()
        say(str(addresses))
        if args.ready_file:
            draft = args.ready_file.with_name(args.ready_file.name + ".tmp")
            draft.write_text(json.dumps(addresses) + "\n")
            draft.replace(args.ready_file)

    try:
        with Progress("Recovering") as progress:
            serve(settings, on_ready, progress.update)
    except StartupError as error:
        raise CommandError(str(error)) from None
    return 0
