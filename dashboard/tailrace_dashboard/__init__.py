"""The dashboard: an HTTP server and a static page that show a broker, read through `Source`.

Its HTTP routes are public. Its Python names are the broker's alone, and may change in any release.
"""

__all__: list[str] = []
