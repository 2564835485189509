"""The broker daemon and the command line. Only `tailrace_broker.testing` is public."""

__all__: list[str] = []
