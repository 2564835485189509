"""The `tailrace_server` fixture."""
