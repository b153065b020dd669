#!/usr/bin/python3
"""crowd.py others|job: the job sends on 1,000 connections to a service, which has 100 clients of the
server begin a statement just then."""
import os
import resource
import socket
import struct
import sys
import time

resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048))


def log_in() -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(f"{os.environ['PGHOST']}/.s.PGSQL.{os.environ['PGPORT']}")
    start = struct.pack("!I", 196608) + b"user\0postgres\0\0"
    connection.sendall(struct.pack("!I", len(start) + 4) + start)
    while not connection.recv(4096).endswith(b"Z\0\0\0\5I"):
        pass
    return connection


def write(name: str, value: object) -> None:
    with open(name, "w", encoding="ascii") as file:
        print(value, file=file)


if sys.argv[1] == "others":
    clients = [log_in() for _ in range(100)]
    service = socket.create_server(("127.0.0.1", 0), backlog=1000)
    write("service", service.getsockname()[1])
    sockets = [service.accept()[0] for _ in range(1000)]
    for each in sockets:
        each.recv(1)
        each.sendall(bytes(300))
    sockets[0].recv(1)
    query = b"SELECT pg_sleep(600) AS bystander\0"
    for each in clients:
        each.sendall(b"Q" + struct.pack("!I", len(query) + 4) + query)
else:
    with open("service", encoding="ascii") as file:
        port = int(file.read())
    sockets = [socket.create_connection(("127.0.0.1", port)) for _ in range(1000)]
    for each in sockets:
        each.sendall(b"1")
    for each in sockets:
        each.recv(300)
    time.sleep(0.1)
    for each in sockets:
        each.sendall(b"2")
    write("sent", "")
time.sleep(600)
