"""The channels between the orchestrator and its workers."""
