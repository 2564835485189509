"""The log on disk: segments, indexes, recovery, retention, compaction. Nothing is public."""

__all__: list[str] = []
