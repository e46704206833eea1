"""The benchmarks of `tools/bench`. Each is a module with a `run` that returns rows of a table.

A *side* is a system under measurement: omni-run, a *peer* such as Ray, or a *floor*, which is the
least hand-written code that does the same work. A *trial* is one workload, such as latency. The
sides run a trial in alternating turns (`turns.py`), each in a process of its own (`program.py`).
"""
