"""The Kafka listener. Importing this package or its `batch` module does not need the extra."""

from .extra import check_extra

__all__ = ["check_extra"]
