"""Sockets for every listener: accepting, TLS, deadlines, and bounded reading and writing."""
