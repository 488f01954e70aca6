"""A filter for the system calls that would get round the limits, or that only widen the way to the kernel."""

import errno
import platform
import struct

# The number of each call on x86-64 and on AArch64, from the kernel's tables.
_DENIED = {
    "unshare": (272, 97),  # in a namespace of its own, code could mount memory without a limit
    "setns": (308, 268),
    "clone3": (435, 435),  # its flags cannot be seen from here, and libc falls back on clone
    "memfd_create": (319, 279),  # these hold memory that no process shows
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "ptrace": (101, 117),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
    "io_uring_setup": (425, 425),
}
_CLONE, _SOCKET = (56, 220), (41, 198)
_MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
_LOAD, _IF_EQUAL, _IF_ABOVE, _IF_ANY, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_ALLOW, _REFUSE = 0x7FFF0000, 0x00050000 | errno.ENOSYS
_X32, _NEW_USER, _VSOCK = 0x40000000, 0x10000000, 40


def program() -> bytes | None:
    """Classic BPF, as `bwrap --seccomp` reads it. None on a processor that it has no numbers for."""
    if platform.machine() not in _MACHINES:
        return None
    column, architecture = _MACHINES[platform.machine()]
    # Each line is an operation, how many lines to skip if true and if false, and a value.
    refuse, allow = (_RETURN, 0, 0, _REFUSE), (_RETURN, 0, 0, _ALLOW)
    lines = [
        (_LOAD, 0, 0, 4),
        (_IF_EQUAL, 1, 0, architecture),
        refuse,
        (_LOAD, 0, 0, 0),
        (_IF_ABOVE, 0, 1, _X32),
        refuse,
    ]
    for numbers in _DENIED.values():
        lines += [(_IF_EQUAL, 0, 1, numbers[column]), refuse]
    # By the first argument. A network namespace does not hold a virtual machine's sockets to its host.
    for numbers, test, value in ((_CLONE, _IF_ANY, _NEW_USER), (_SOCKET, _IF_EQUAL, _VSOCK)):
        lines += [(_IF_EQUAL, 0, 4, numbers[column]), (_LOAD, 0, 0, 16), (test, 0, 1, value), refuse, allow]
    return b"".join(struct.pack("HBBI", *line) for line in [*lines, allow])
