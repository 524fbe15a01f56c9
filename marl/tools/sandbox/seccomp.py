"""A seccomp filter that denies the system calls with which sandboxed code could evade its memory limit."""

import errno
import platform
import struct

ARCHITECTURES = {"x86_64": (0xC000003E, (319, 447, 29, 68)), "aarch64": (0xC00000B7, (279, 447, 194, 186))}
"""By machine: its `AUDIT_ARCH` value, and its numbers for memfd_create, memfd_secret, shmget and msgget."""

# Classic BPF opcodes.
LOAD_WORD = 0x20
JUMP_IF_EQUAL = 0x15
JUMP_IF_AT_LEAST = 0x35
RETURN = 0x06

# Offsets in the kernel's `struct seccomp_data`.
SYSCALL_NUMBER_OFFSET = 0
ARCHITECTURE_OFFSET = 4

ACTION_ALLOW = 0x7FFF0000
ACTION_DENY = 0x00050000 | errno.ENOSYS
X32_SYSCALL_BIT = 0x40000000
"""Set in the system call numbers of the x32 ABI, which would bypass the checks by number."""


def build_memory_filter() -> bytes:
    """Return the filter as a classic BPF program. On an unknown architecture, it allows every system call.

    An instruction is `(opcode, instructions to skip if true, instructions to skip if false, operand)`.
    """
    if platform.machine() not in ARCHITECTURES:
        return struct.pack("HBBI", RETURN, 0, 0, ACTION_ALLOW)
    architecture, denied_syscalls = ARCHITECTURES[platform.machine()]
    deny_conditions = [(JUMP_IF_AT_LEAST, X32_SYSCALL_BIT), *((JUMP_IF_EQUAL, syscall) for syscall in denied_syscalls)]
    instructions = [
        (LOAD_WORD, 0, 0, ARCHITECTURE_OFFSET),
        (JUMP_IF_EQUAL, 0, len(deny_conditions) + 2, architecture),
        (LOAD_WORD, 0, 0, SYSCALL_NUMBER_OFFSET),
    ]
    for index, (opcode, operand) in enumerate(deny_conditions):
        instructions.append((opcode, len(deny_conditions) - index, 0, operand))
    instructions += [(RETURN, 0, 0, ACTION_ALLOW), (RETURN, 0, 0, ACTION_DENY)]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in instructions)
