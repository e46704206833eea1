"""Workers that reach the orchestrator over TCP: on other hosts, or where there is no `ipc://`."""
