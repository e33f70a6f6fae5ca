import os
from contextlib import suppress
from pathlib import Path

from aptbench_callback.base.processes import collect_less_often

if __name__ == "__main__":
    # Standard output is the pipe to the supervisor. What libraries print goes to the log instead.
    events = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)
    # When the machine runs short of memory, training comes first. vLLM inherits this.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")

    collect_less_often()
    from aptbench_callback.sidecar.worker import main

    main(events)
