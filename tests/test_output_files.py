"""Where commands write to and read from, as a shell can arrange it."""

import shutil
import subprocess
import sys
import zipfile

import pytest
from backend import ROOT
from support import child_environment

from cuda_graphkit._tables import MOST_FOLDED_ROWS, table_text
from cuda_graphkit.cli import main

DATA = ROOT / "tests" / "data"


def shell(line, folder):
    script = f'gk() {{ "{sys.executable}" -m cuda_graphkit "$@"; }}; D="{DATA}"; {line}'
    env = child_environment()
    env["PYTHONPATH"] += f":{ROOT}"
    return subprocess.run(["bash", "-c", script], cwd=folder, env=env, capture_output=True, text=True)


def test_standard_output_is_appended_to(tmp_path):
    done = shell("echo first >log; gk report $D/profile-1.0.json --format csv -o /dev/stdout >>log", tmp_path)
    assert done.returncode == 0 and (tmp_path / "log").read_text().startswith("first\nkind,name")


def test_an_archive_can_go_through_a_pipe(tmp_path):
    shell("gk repro extract $D/recording-1.0 -o /dev/stdout | cat >piped.zip", tmp_path)
    with zipfile.ZipFile(tmp_path / "piped.zip") as archive:
        assert archive.testzip() is None and "manifest.json" in archive.namelist()


@pytest.mark.parametrize("trace", ["profile-1.0.json", "nsight/trace.sqlite"])
def test_a_trace_can_come_through_a_pipe(trace, tmp_path):
    piped, plain = (shell(f"gk report {each}", tmp_path) for each in (f"<(cat $D/{trace})", f"$D/{trace}"))
    assert piped.stdout == plain.stdout and "records matched" in plain.stdout


@pytest.mark.parametrize("command", [["report", DATA / "pytorch/trace.json"], ["repro", "extract"]])
def test_an_input_inside_a_folder_is_not_overwritten(command, tmp_path, capsys):
    folder = shutil.copytree(
        DATA / ("pytorch" if command[0] == "report" else "recording-1.0"), tmp_path / "in"
    )
    (document,) = folder.glob("graph-*.json")
    before = document.read_bytes()
    assert main([*map(str, command), str(folder), "-o", str(document)]) == 2
    assert document.read_bytes() == before and "would overwrite" in capsys.readouterr().err
    assert [main([*map(str, command), str(folder), "-o", str(folder / "new.json")]) for _ in "12"] == [0, 0]


def test_a_private_file_stays_private(tmp_path):
    (output := tmp_path / "report.txt").touch(0o600)
    assert main(["report", str(DATA / "profile-1.0.json"), "-o", str(output)]) == 0
    assert output.stat().st_mode & 0o777 == 0o600 and output.read_text()


def test_an_error_of_the_system_names_the_file(tmp_path, capsys):
    assert main(["report", str(DATA / "profile-1.0.json"), "-o", str(tmp_path / "none" / "a.txt")]) == 2
    assert capsys.readouterr().err.endswith(f"No such file or directory: '{tmp_path}/none/a.txt'\n")


def test_a_long_table_has_a_line_for_each_row_and_keeps_text_as_text():
    rows = [("[bold]\x1b\n", None, count) for count in range(MOST_FOLDED_ROWS + 1)]
    lines = table_text(("Name", "Empty", "Count"), rows, whole=True, numbers=["Count"]).strip().splitlines()
    assert [each.split() for each in lines[1:]] == [[r"[bold]\x1b\n", str(count)] for *_, count in rows]
