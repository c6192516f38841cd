"""Starts the code interpreter's kernel with Jupyter's own client, inside a sandbox.

Prints the seconds until its first result, and then the median seconds of a round trip. The arguments are the code for
the first result, the code for a round trip, and the number of round trips.
"""

import statistics
import sys
import time

from jupyter_client.manager import start_new_kernel

first_code, warm_code, count = sys.argv[1:]
began = time.perf_counter()
manager, client = start_new_kernel(kernel_name="python")


def run(code: str) -> None:
    reply = client.execute_interactive(code, allow_stdin=False, output_hook=lambda _: None)
    assert reply["content"]["status"] == "ok"


run(first_code)
print(time.perf_counter() - began)

round_trips = []
for _ in range(int(count)):
    began = time.perf_counter()
    run(warm_code)
    round_trips.append(time.perf_counter() - began)
print(statistics.median(round_trips))
manager.shutdown_kernel(now=True)
