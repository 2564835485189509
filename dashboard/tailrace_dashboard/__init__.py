"""The dashboard: an HTTP server and a static page that show a broker, read through `Source`."""

from .routes import ROUTES
from .server import Dashboard, Limits
from .source import Source, Viewer

__all__ = ["ROUTES", "Dashboard", "Limits", "Source", "Viewer"]
