"""A damaged trace, archive or plan gets a typed error or is usable. Nothing else happens."""

import json
import zipfile
from contextlib import suppress

import pytest
from backend import ROOT
from hypothesis import given
from mutation import mutants
from rerunning import rewritten

import cuda_graphkit as gk
from cuda_graphkit.profiling.report import report_of_files
from cuda_graphkit.repro.archive import Rerun, open_archive

DATA = ROOT / "tests" / "data"


@pytest.mark.parametrize("trace", ["profile-1.0.json", "pytorch/trace.json"])
def test_traces(tmp_path, trace):
    @given(mutants((DATA / trace).read_text()))
    def check(mutant):
        (tmp_path / "trace").write_text(json.dumps(mutant))
        with suppress(gk.TraceError):
            report = report_of_files(tmp_path / "trace", [DATA / "pytorch"], None)
            assert sum(report.counts[:4]) == len(report._trace.records)
            assert all(map(report.render, ("text", "json", "csv", "html", "perfetto")))

    check()


@pytest.mark.parametrize("name", ["repro-1.0.zip", "plan-1.0.zip"])
def test_archives_and_plans(tmp_path, name):
    @given(mutants(zipfile.ZipFile(DATA / name).read("manifest.json")))
    def check(mutant):
        path = rewritten(
            DATA / name, tmp_path / name, lambda manifest, _: manifest.clear() or manifest.update(mutant)
        )
        with suppress(gk.ReproError):
            if name.startswith("plan"):
                assert len(gk.Plan.load(path).uids) <= 2
            else:
                executions, blobs = open_archive(path)
                assert len(Rerun(executions[0], blobs).steps) == 5

    check()
