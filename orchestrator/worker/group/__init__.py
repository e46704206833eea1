"""Several processes as one worker, for a model that is split over devices.

Rank 0 is the worker that the orchestrator knows, and the other ranks are its children. Rank 0 runs
the ordinary runner on a `GroupStage`, which sends each call to the others, makes it on rank 0 too,
and waits until all have made it. So the ranks see the same calls in the same order, and their
collectives match.
"""
