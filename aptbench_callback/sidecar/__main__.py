import os

if __name__ == "__main__":
    # Standard output is the pipe to the supervisor. What libraries print goes to the log instead.
    events = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)

    from aptbench_callback.sidecar.worker import main

    main(events)
