"""Runs a command, and kills the whole process group once the command or its owner has ended.

A script of its own, on the standard library alone, so that it works when the command hangs and
when the owner gets SIGKILL. Usage: tether.py LIFELINE_FD OWNER_PID COMMAND...
"""

import os
import select
import signal
import subprocess
import sys


def main() -> None:
    lifeline, owner = int(sys.argv[1]), int(sys.argv[2])
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        child = subprocess.Popen(sys.argv[3:])
        while (code := child.poll()) is None:
            # The owner's forks, such as data loaders, can hold the pipe open after it has gone.
            if select.select([lifeline], [], [], 0.1)[0] or os.getppid() != owner:
                return
        ending = f"exit code {code}" if code >= 0 else signal.Signals(-code).name
        print(f"The process ended with {ending}.", file=sys.stderr, flush=True)
    except OSError as error:
        print(f"Error: {error}", file=sys.stderr, flush=True)
    finally:
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main()
