import os
import sys
import time
from pathlib import Path

from aptbench_callback.base.processes import TetheredProcess

command = ["sh", "-c", "trap '' TERM INT; sleep 600 & sleep 600; true"]
TetheredProcess(command, os.environ, Path(sys.argv[1]), piped=False)
if fork := os.fork():
    print(fork, flush=True)
time.sleep(120)
