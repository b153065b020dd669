#!/usr/bin/python3
"""threads.py COMMAND...: the main thread waits for COMMAND, while two others write to the log."""
import os
import signal
import sys
import threading
import time


def tick() -> None:
    while os.path.exists("alive"):
        with open("log", "a", encoding="ascii") as log:
            log.write("A\n")
        time.sleep(0.02)


signal.signal(signal.SIGINT, signal.SIG_DFL)
child = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ)
for _ in range(2):
    threading.Thread(target=tick, daemon=True).start()
sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
