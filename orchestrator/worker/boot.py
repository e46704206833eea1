"""The script that a worker's interpreter runs: `python boot.py LABEL`, with settings in the
environment.

It imports the copy of omni-run that it is part of, so a stage's own interpreter (`runtime.python`)
needs only msgspec and pyzmq.
"""

import importlib.util
import json
import os
import sys
from contextlib import suppress

_NEEDED = {"msgspec": "msgspec", "zmq": "pyzmq"}  # From a module to its package's name.


def boot() -> None:
    settings = json.loads(os.environ.pop("OMNI_RUN_WORKER"))
    # From here on the reaper knows this process, even if the orchestrator is already gone.
    if (reaper := settings.get("reaper")) is not None:
        with suppress(BrokenPipeError):
            os.write(reaper, b"+%d\n" % os.getpid())
        os.close(reaper)
    if (arena := settings.get("arena")) is not None:
        os.set_inheritable(arena, False)

    sys.path[:] = settings["path"] or sys.path[1:]
    package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    spec = importlib.util.spec_from_file_location("orchestrator", f"{package}/__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules["orchestrator"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if missing := [pip for name, pip in _NEEDED.items() if not importlib.util.find_spec(name)]:
        sys.exit(
            f"A worker's interpreter needs msgspec and pyzmq. "
            f"Run: {sys.executable} -m pip install {' '.join(missing)}"
        )
    del sys.argv[1:]  # The label is for `ps`. Model code that calls argparse must not see it.
    from orchestrator.redaction import redact_standard_streams
    from orchestrator.worker.process import main

    redact_standard_streams()
    main(settings)


if __name__ == "__main__":
    boot()
