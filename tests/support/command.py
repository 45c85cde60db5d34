"""Runs convtune as a user does: in a process of its own."""

import json
import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "convtune"]
FAULTS = ROOT / "tests" / "support" / "faulty_kernels.py"
LOG_ON = {"MIOPEN_DEBUG_CONV_MLIR_LOG_TUNING_CONFIGS": "1"}
SMALL = "conv -n 2 -c 6 -H 7 -W 7 -k 4 -y 3 -x 3 -p 1 -q 1 -F 1 -I NCHW -f NCHW -O NCHW"


@dataclass
class Finished:
    code: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)

    @property
    def problem(self):
        (only,) = self.json["problems"]
        return only

    @property
    def repros(self):
        return re.findall(r"^repro: (.*)$", self.stderr, re.MULTILINE)

    def logged(self, event):
        return re.findall(rf"^convtune: Warning \[{event}\] (.*)$", self.stderr, re.MULTILINE)


def environment(extra=None):
    paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths), **(extra or {})}


def convtune(*arguments, env=None, cwd=None, stdin=None):
    finished = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        input=stdin,
        env=environment(env),
        cwd=cwd,
        timeout=600,
    )
    return Finished(finished.returncode, finished.stdout, finished.stderr)


def paste(repro, *extra):
    """Runs a printed `convtune run ...` line, split as a shell would split it."""
    return convtune(*shlex.split(repro)[1:], *extra)
