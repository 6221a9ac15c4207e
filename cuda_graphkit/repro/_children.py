"""Runs a child process to its end, and passes on the signals that are meant for it."""

from __future__ import annotations

import signal
import subprocess
from collections.abc import Mapping, Sequence

PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


def run_child(command: Sequence[str], env: Mapping[str, str]) -> int:
    """Return the child's exit status as a shell gives it.

    Ctrl-C and job schedulers signal the whole process group, the child included, and a second signal would
    interrupt its cleanup. A handler cannot see whom a signal was sent to, so an idle process in the group
    shows that by dying.
    """

    def start_idle() -> subprocess.Popen[bytes]:
        return subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)

    idle, previous = start_idle(), {}

    def pass_on(number: int, frame: object) -> None:
        nonlocal idle
        try:
            idle.wait(0.1)
        except subprocess.TimeoutExpired:
            child.send_signal(number)
        else:
            idle.communicate()
            idle = start_idle()

    try:
        child = subprocess.Popen(command, env=env)
        for number in PASSED_ON:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                previous[number] = signal.signal(number, pass_on)
        status = child.wait()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        idle.communicate()
    return status if status >= 0 else 128 - status
