"""What both listeners translate onto: topics, appends, reads, commits and permissions."""

from .core import Core, open_core
from .partition import Partition, Topic

__all__ = ["Core", "Partition", "Topic", "open_core"]
