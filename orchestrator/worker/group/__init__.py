"""Several processes as one worker.

Rank 0 is the worker that the orchestrator knows, and the others are its children. It tells them
each call into the stage's code, makes the call itself, and waits until all have made it. So the
ranks see the same calls in the same order, and their collectives match.
"""
