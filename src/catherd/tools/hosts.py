"""Which hosts a tool may reach: those that are listed, and only at addresses that are public or listed too."""

import asyncio
import ipaddress
import socket
from collections.abc import Sequence
from fnmatch import fnmatchcase

from catherd.spec.errors import UsageError

Address = ipaddress.IPv4Address | ipaddress.IPv6Address
# These IPv6 ranges carry an IPv4 address in their last 32 bits.
_CARRIERS = [ipaddress.ip_network(each) for each in ("::ffff:0:0/96", "64:ff9b::/96")]


def is_public(address: Address) -> bool:
    if isinstance(address, ipaddress.IPv6Address):
        if any(address in network for network in _CARRIERS):
            return is_public(ipaddress.IPv4Address(int(address) & 0xFFFFFFFF))
        if address.sixtofour or address.teredo or address.is_site_local:
            return False
    return address.is_global and not address.is_multicast and not address.is_reserved


class HostGuard:
    def __init__(self, hosts: Sequence[str], networks: Sequence[str] = ()) -> None:
        self._listed, self._networks = hosts, [ipaddress.ip_network(each) for each in networks]
        self._rules: list[tuple[str, str]] = []
        for host in hosts:
            name, colon, port = host.rpartition(":")
            name, port = (name, port) if colon and not host.endswith("]") else (host, "")
            self._rules.append((_ascii(name.strip("[]")), port))

    def require(self, host: str, port: int) -> str:
        """The entry that lists this host and port. Raises UsageError."""
        host = _ascii(host)
        found = [
            name
            for name, ports in self._rules
            if fnmatchcase(host, name) and (ports in ("*", str(port)) or (not ports and port in (80, 443)))
        ]
        if not found:
            raise UsageError(f"{host[:200]}:{port} is not a listed host; those are {', '.join(self._listed)}")
        return host if host in found else found[0]

    async def resolve(self, host: str, port: int) -> list[str]:
        """The addresses to connect to. Connecting by name afterwards would let a second answer differ."""
        entry = self.require(host, port)
        try:
            found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except OSError, UnicodeError:
            raise UsageError(f"cannot find the address of {host[:200]}") from None
        addresses = list(dict.fromkeys(str(each[4][0]) for each in found))
        for text in addresses:
            self.require_address(host, entry, ipaddress.ip_address(text))
        return addresses

    def require_address(self, host: str, entry: str, address: Address) -> None:
        is_named = entry == str(address) or (entry == "localhost" and address.is_loopback)
        if not (is_named or is_public(address) or any(address in network for network in self._networks)):
            raise UsageError(f"{host[:200]} leads to a private address, which is not listed")


def _ascii(host: str) -> str:
    try:
        return host.lower().removesuffix(".").encode("idna").decode()
    except UnicodeError:
        raise UsageError(f"'{host[:200]}' is not a host name") from None
