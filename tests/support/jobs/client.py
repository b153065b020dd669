#!/usr/bin/python3
"""client.py HOST PORT SQL [SOURCE_PORT]: runs SQL with no library, no name and no use of PG* variables."""
import socket
import struct
import sys

connection = socket.socket()
if len(sys.argv) > 4:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    connection.bind(("127.0.0.1", int(sys.argv[4])))
connection.connect((sys.argv[1], int(sys.argv[2])))
start = struct.pack("!I", 196608) + b"user\0postgres\0\0"
connection.sendall(struct.pack("!I", len(start) + 4) + start)
while not connection.recv(4096).endswith(b"Z\0\0\0\5I"):
    pass
query = sys.argv[3].encode() + b"\0"
connection.sendall(b"Q" + struct.pack("!I", len(query) + 4) + query)
while connection.recv(4096):
    pass
