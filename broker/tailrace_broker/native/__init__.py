"""The native listener: a thin translation of the protocol's messages onto the core."""
