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
# This has the names at which a group has failed to connect, so that later groups do not wait again.
_unreachable: set[str] = set()


def make_matcher(
    member: Membership, all_gather: Callable[[bytes], list[bytes]]
) -> tuple[_core.Matcher, bool]:
    """Return this rank's matcher, and whether it reaches every rank. All ranks get one answer.

    In a group that spans hosts, the matchers talk by plain TCP. They serve only their own hosts if
    any rank has chosen Gloo's transport, which may be one that encrypts, or if any rank fails to
    connect to another host.
    """
    timeout = member.timeout.total_seconds()
    meet = partial(_core.Matcher, member.rank, member.size, timeout, all_gather)
    local = meet()
    if not local.other_hosts():
        return local, True
    name = _name_for_gloo()
    may_try = name not in _unreachable and "GLOO_DEVICE_TRANSPORT" not in os.environ
    # Rank 0's secret serves the whole group. A rank that may not try gives an empty one.
    tokens = all_gather(secrets.token_hex(_TOKEN_BYTES).encode() if may_try else b"")
    if not all(tokens):
        return local, False
    networked = meet(own_name=name, token=tokens[0].decode())
    # The limit leaves the other ranks time to hear the answer before their own timeout.
    has_reached = networked.reaches_other_host(min(_SECONDS_TO_REACH, timeout / 4))
    if all(all_gather(b"reached" if has_reached else b"")):
        local.abort()
        return networked, True
    if not has_reached:
        _unreachable.add(name)
    networked.abort()
    return local, False


def _name_for_gloo() -> str:
    """The network interface or the host name at which Gloo listens, so that peers can reach it."""
    return os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0] or socket.gethostname()
