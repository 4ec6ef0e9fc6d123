"""Runs Python, and the command, in processes of their own."""

import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

ROOT = Path(__file__).parents[2]
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def start(*arguments, **environment):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": path, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    try:
        stdout, stderr = process.communicate(timeout=240)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run_script(script, **environment):
    """What the script printed. It must succeed."""
    result = finish(start("-c", dedent(script), **environment))
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def run_command(*arguments, **environment):
    result = finish(start("-m", "nvrtc_kernels", *arguments, **environment))
    assert "Traceback" not in result.stderr, result.stderr
    return result
