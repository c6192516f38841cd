"""Types into `hearth sandbox exec -it` through a real terminal, and prints its exit code."""

import os
import pty
import signal
import subprocess
import sys
import termios

hearth, sandbox = sys.argv[1:]
pid, terminal = pty.fork()
if pid == 0:
    termios.tcsetwinsize(0, (30, 100))
    os.execv(hearth, [hearth, "sandbox", "exec", "-it", sandbox])


def converse(keys, answer):
    os.write(terminal, keys)
    seen = b""
    while answer not in seen:
        seen += os.read(terminal, 4096)
        print(seen[-200:], file=sys.stderr)


signal.alarm(90)
converse(b"", b"$ ")
converse(b"stty size\r", b"30 100")
termios.tcsetwinsize(terminal, (40, 120))
converse(b"until stty size | grep -q 120; do sleep 0.1; done; echo $((6 * 7))\r", b"42\r\n")
converse(b"python3 -c 'import time; print(5 * 11); time.sleep(600)'\r", b"55\r\n")
subprocess.run([hearth, "sandbox", "fork", sandbox], check=True, stdout=subprocess.DEVNULL)
converse(b"\x03", b"KeyboardInterrupt")
converse(b"exit 5\r", b"exit")
print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
