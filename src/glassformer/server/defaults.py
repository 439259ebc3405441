"""Where a server listens. The command's help reads it too."""

HOST = "127.0.0.1"
PORT = 8000
