"""Copy the topic `events` into SQLite exactly once, then stop.

The offsets are stored in the same transaction as the rows, so a crash at any moment neither
loses a row nor doubles one. The group only shares out the partitions and shows the lag.

Usage: python sqlite_sink.py [HOST:PORT [DATABASE]]
"""

import sqlite3
import sys
from contextlib import closing

import tailrace.sync
from tailrace import Batch, TopicPartition

SCHEMA = """
    CREATE TABLE IF NOT EXISTS events (timestamp INTEGER, key BLOB, value BLOB);
    CREATE TABLE IF NOT EXISTS offsets (topic TEXT, part INTEGER, next INTEGER,
                                        PRIMARY KEY (topic, part));
"""


def stored_offsets(
    database: sqlite3.Connection, partitions: list[TopicPartition]
) -> dict[TopicPartition, int]:
    rows = database.execute("SELECT topic, part, next FROM offsets")
    known = {(topic, partition): offset for topic, partition, offset in rows}
    return {partition: known.get(partition, 0) for partition in partitions}


def store(database: sqlite3.Connection, batch: Batch) -> None:
    with database:
        database.execute("BEGIN IMMEDIATE")
        # A sink that stalled and lost its partitions must not repeat its successor's rows.
        done = stored_offsets(database, list(batch.next_offsets))
        database.executemany(
            "INSERT INTO events VALUES (?, ?, ?)",
            [
                (record.timestamp, record.key, record.value)
                for record in batch
                if record.offset >= done[TopicPartition(record.topic, record.partition)]
            ],
        )
        database.executemany(
            "INSERT OR REPLACE INTO offsets VALUES (?, ?, ?)",
            [(*name, max(offset, done[name])) for name, offset in batch.next_offsets.items()],
        )


def main(address: str = "127.0.0.1:7450", path: str = "events.db") -> None:
    with closing(sqlite3.connect(path)) as database, tailrace.sync.connect(address) as client:
        database.executescript(SCHEMA)
        with client.consumer(
            "events",
            group="sqlite-sink",
            start=lambda partitions: stored_offsets(database, partitions),
            until="end",
        ) as consumer:
            for batch in consumer.batches(max_records=1000, max_wait=1):
                store(database, batch)
        print(database.execute("SELECT count(*) FROM events").fetchone()[0], "rows")


if __name__ == "__main__":
    main(*sys.argv[1:])
