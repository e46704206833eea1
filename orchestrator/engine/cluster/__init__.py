"""Workers that reach the orchestrator over TCP: on other hosts, or on a system other than Linux."""
