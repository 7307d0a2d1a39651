"""Print this machine's values of fleetrun's --master and --host, given IP:PORT of the first machine.

fleetrun serves the meeting only where its own address is that of --master, and waits for ever if that is nowhere.
"""

import socket
import sys
import time
from contextlib import suppress

from gpt_static.errors import InputError
from gpt_static.train.workers.addresses import own_address, parse_port, resolve

PATIENCE_SECONDS = 600


def find_master(master: str, patience: float) -> tuple[str, str]:
    """On any machine but the first, returns once the first is listening."""
    name, _, digits = master.rpartition(":")
    port = parse_port(digits, "MASTER")
    first = resolve(name, "MASTER", "Give the first machine's address.")
    own, deadline = own_address(first), time.monotonic() + patience
    while own != first and not _answers(first, port):
        if time.monotonic() > deadline:
            raise InputError(
                f"Nothing answers at {first}:{port} after {patience:g} s, and this machine is {own}. "
                "MASTER must be an address at which all reach the first machine, and the command must run there too."
            )
        time.sleep(min(1, patience))
    return f"{first}:{port}", own


def _answers(address: str, port: int) -> bool:
    with suppress(OSError), socket.create_connection((address, port), timeout=5):
        return True
    return False


if __name__ == "__main__":
    try:
        print(*find_master(sys.argv[1], PATIENCE_SECONDS))
    except InputError as error:
        print(f"gpt-static: error: {error}", file=sys.stderr)
        sys.exit(2)
