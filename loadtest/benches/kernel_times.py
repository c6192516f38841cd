"""Starts the code interpreter's kernel with Jupyter's own client, inside a sandbox.

Prints the seconds until the first result of the code in its first argument. Given more code and a count, it then takes
turns for ever. Each turn begins when the FIFO `begin` is written, runs that code so many times, and writes the median
seconds of a round trip to the FIFO `median`.
"""

import statistics
import sys
import time
from pathlib import Path

from jupyter_client.manager import start_new_kernel

first_code, *turn = sys.argv[1:]
began = time.perf_counter()
manager, client = start_new_kernel(kernel_name="python")


def run(code: str) -> None:
    reply = client.execute_interactive(code, allow_stdin=False, output_hook=lambda _: None)
    assert reply["content"]["status"] == "ok"


def time_round_trip(code: str) -> float:
    began = time.perf_counter()
    run(code)
    return time.perf_counter() - began


run(first_code)
print(time.perf_counter() - began)

while turn:
    warm_code, count = turn
    Path("/dev/shm/begin").read_text()
    median = statistics.median(time_round_trip(warm_code) for _ in range(int(count)))
    Path("/dev/shm/median").write_text(str(median))
manager.shutdown_kernel(now=True)
