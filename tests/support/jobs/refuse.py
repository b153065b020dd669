#!/usr/bin/python3
"""refuse.py getrandom|AF_UNIX|AF_NETLINK COMMAND...: runs it under a seccomp filter that refuses that."""
import ctypes
import errno
import os
import platform
import socket
import struct
import sys

SOCKET, GETRANDOM = {"x86_64": (41, 318), "aarch64": (198, 278)}[platform.machine()]
LOAD, JUMP_IF_EQUAL, RETURN, ERRNO, ALLOW = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
if sys.argv[1] == "getrandom":
    program = [(LOAD, 0, 0, 0), (JUMP_IF_EQUAL, 0, 1, GETRANDOM), (RETURN, 0, 0, ERRNO | errno.EACCES)]
else:
    program = [
        (LOAD, 0, 0, 0),
        (JUMP_IF_EQUAL, 0, 3, SOCKET),
        (LOAD, 0, 0, 16),
        (JUMP_IF_EQUAL, 0, 1, getattr(socket, sys.argv[1])),
        (RETURN, 0, 0, ERRNO | errno.EAFNOSUPPORT),
    ]
program.append((RETURN, 0, 0, ALLOW))
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
prctl = ctypes.CDLL(None).prctl
assert prctl(38, 1, 0, 0, 0) == 0  # PR_SET_NO_NEW_PRIVS
assert prctl(22, 2, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0) == 0  # PR_SET_SECCOMP
os.execvp(sys.argv[2], sys.argv[2:])
