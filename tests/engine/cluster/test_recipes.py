"""The manual's commands, as they are printed, on two hosts."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import PATIENCE_S
from support.cluster import NEAR, doc_blocks

# Each runs the words from `omni-run` on, on the host that the real one would choose.
STAND_IN = """#!/bin/sh
case "$*" in *"--name master"*) where="" ;; *) where="{far}" ;; esac
case "$*" in *" -d "*) detach="&" ;; *) detach="" ;; esac
while [ "$1" != omni-run ]; do shift; done
eval exec $where env -C {folder} "$@" $detach
"""


@pytest.mark.parametrize("sign", ["# On another host", "#SBATCH", "docker run"])
def test_the_recipe_runs(hosts, tmp_path, sign):
    near, far = hosts
    [recipe] = (block for block in doc_blocks(tmp_path) if sign in block)
    if sign.startswith("# On"):
        _, here, _, there = recipe.replace("10.0.0.1", NEAR).splitlines()
        recipe = f"srun {there} &\n{here}"
    for name in ("srun", "docker"):
        (tmp_path / name).write_text(STAND_IN.format(far=" ".join(far.prefix), folder=tmp_path))
        (tmp_path / name).chmod(0o755)
    (tmp_path / "hosts").write_text(f"{NEAR} master\n")
    far.run(f"mount --bind {tmp_path}/hosts /etc/hosts")
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    # A process can enter no host but one inside its own, so this one keeps the test's process ids.
    here = [word for word in near.prefix if word.startswith(("nsenter", "--uts"))]
    script = f"mount --bind {tmp_path}/hosts /etc/hosts; {recipe}"
    with open(tmp_path / "said", "w") as said:
        subprocess.run(
            [*here, "unshare", "--mount", "sh", "-ec", script],
            cwd=tmp_path,
            env={**os.environ, "PATH": path},
            stdout=said,
            timeout=PATIENCE_S,
            check=True,
        )
    assert "HELLO, from worker" in (tmp_path / "said").read_text()
