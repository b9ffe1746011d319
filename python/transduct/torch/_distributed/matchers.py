"""Makes the matcher of a process group, which carries its CPU messages."""

import os
import secrets
import socket
from collections.abc import Callable
from functools import partial

from transduct import _core
from transduct.torch._distributed.inner_backends import Membership

_SECONDS_TO_REACH = 5.0
_TOKEN_BYTES = 16


def make_matcher(
    member: Membership, all_gather: Callable[[bytes], list[bytes]]
) -> tuple[_core.Matcher, bool]:
    """Return this rank's matcher, and whether it reaches every rank. All ranks get one answer.

    In a group that spans hosts, the matcher needs UCX on every rank. So each rank sends a packet to
    another host, and if any of them fails, the matchers serve only their own hosts.
    """
    timeout = member.timeout.total_seconds()
    meet = partial(_core.Matcher, member.rank, member.size, timeout, all_gather)
    local = meet()
    if not local.other_hosts():
        return local, True
    token = all_gather(secrets.token_hex(_TOKEN_BYTES).encode())[0].decode()
    networked = meet(own_name=_name_for_gloo(), token=token)
    # The limit leaves the other ranks time to hear the answer before their own timeout.
    has_reached = networked.reaches_other_host(min(_SECONDS_TO_REACH, timeout / 4))
    if all(all_gather(b"reached" if has_reached else b"")):
        local.abort()
        return networked, True
    networked.abort()
    return local, False


def _name_for_gloo() -> str:
    """The network interface or the host name at which Gloo listens, so that peers can reach it."""
    return os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0] or socket.gethostname()
