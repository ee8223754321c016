"""When on PYTHONPATH, this makes every Python process reject non-loopback connections, and log them to GUARD_LOG."""

import os
import sys
from pathlib import Path

LOOPBACK_HOSTS = {None, "", "localhost", "127.0.0.1", "::1", "::ffff:127.0.0.1"}
LOG_PATH = Path(os.environ["GUARD_LOG"])


def reject_remote_hosts(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if host not in LOOPBACK_HOSTS:
        with LOG_PATH.open("a") as log:
            log.write(f"{sys.argv[0]}: {event} {host}\n")
        raise OSError(f"{host} is not a loopback address")


LOG_PATH.touch()
sys.addaudithook(reject_remote_hosts)
