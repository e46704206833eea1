"""The loops that run a stage: `call.py` for a `Stage` or a function, `step.py` for a `StepStage`,
and `asynchronous.py` for async code.

A request goes through three files. `base.py` receives it and decodes its input, the runner calls
the stage, and `outbox.py` encodes the result and sends it. All of that happens on one thread.

With a quick stage these files are most of a request's cost, about 3 microseconds, and each further
Python call shows. So what most requests don't need is decoded lazily or decided once at load.

A slot of shared memory is released when the last reference to its lease goes. Nothing here may
keep a finished task, or tie one into a reference cycle.
"""
