"""The addresses by which machines reach each other. A machine's own name often resolves to loopback."""

import ipaddress
import socket

from gpt_static.errors import InputError


def resolve(host: str, source: str, fix: str) -> str:
    """The IPv4 address of a host that the variable `source` names."""
    try:
        return socket.gethostbyname(host)
    except (OSError, UnicodeError):
        raise InputError(f"{source} names {host!r}, which has no IPv4 address on this machine. {fix}") from None


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def own_address(towards: str) -> str:
    """This machine's address on its route to another. Connecting a datagram socket sends nothing."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((towards, 1))
        except OSError as error:
            raise InputError(f"This machine has no route to {towards}: {error.strerror}. Check the address.") from None
        address: str = probe.getsockname()[0]
        return address


def parse_port(text: str, source: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 2**16):
        raise InputError(f"{source} gives the port {text!r}, but a port is a number from 1 to 65535.")
    return int(text)
