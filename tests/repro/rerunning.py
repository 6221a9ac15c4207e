import json
import sys
import zipfile
from pathlib import Path

from support import run_python

PROGRAMS = Path(__file__).with_name("programs.py")
# Runs the command, and fails if that took an array library.
WITHOUT_ARRAYS = """
import sys
from cuda_graphkit.cli import main
status = main()
assert not {"numpy", "torch", "cupy", "numba", "cuda.core"} & set(sys.modules)
sys.exit(status)
"""


def repro(*args):
    done = run_python("repro", *args, code=WITHOUT_ARRAYS)
    return done.returncode, done.stdout + done.stderr


def succeeds(*args):
    status, text = repro(*args)
    assert status == 0, text
    return text


def run_plan(path, code):
    """Start afresh if an address happens to be taken, as the error advises and as `repro run` does."""
    for _ in range(5):
        done = run_python(path, code=code)
        if done.stdout or "is in use in this process" not in done.stderr:
            break
    return done


def recorded(folder, name, *options, script=PROGRAMS, args=()):
    succeeds("record", "-o", folder / "recording", *options, "--", sys.executable, script, name, *args)
    return folder / "recording"


def rewritten(source, target, change):
    """Copy a zip file, after `change(manifest, other members)`."""
    with zipfile.ZipFile(source) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(members.pop("manifest.json"))
    change(manifest, members)
    with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in {"manifest.json": json.dumps(manifest), **members}.items():
            archive.writestr(name, data)
    return target
