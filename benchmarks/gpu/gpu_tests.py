"""Runs the tests that are marked `gpu`, a few at once, since they spend their time compiling.

In a rehearsal this file is a plugin of pytest too. It lets those that go through the usual choice of kernel run on a
CPU, and leaves out those that call cuDNN by name.
"""

import collections
import importlib.util
import os
import re
from pathlib import Path

import pytest

from benchmarks.gpu.job import ROOT, Job

PORTABLE = "tests/test_on_gpu.py"
KERNEL_TESTS = "(attention or mosaic)"  # in their names
SEVERAL_GPUS = re.compile(r"(several|two|\d+) GPUs")  # in the reason for a skip
WORKERS = 4


@pytest.hookimpl(trylast=True)  # after -m has chosen them
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    items[:] = [item for item in items if item.nodeid.startswith(PORTABLE)]
    for item in items:
        for node in item.listchain():
            node.own_markers = [marker for marker in node.own_markers if marker.name != "gpu"]


class Tally:
    """Tells of each test as it ends."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.counts = collections.Counter(passed=0, failed=0, skipped=0)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self.counts[report.outcome] += 1
            self.job.record("tests", **self.counts)
        is_excused = report.skipped and self.job.devices == 1 and SEVERAL_GPUS.search(report.longreprtext)
        if not (report.passed or is_excused):  # a test that skips has shown nothing
            print(report.longreprtext)
            reasons = [line[1:].strip() for line in report.longreprtext.splitlines() if line.startswith("E ")]
            reason = " ".join(reasons or report.longreprtext.split())[:200]
            self.job.tell(error=f"{report.nodeid.rpartition('::')[2]} {report.outcome}: {reason}")


def marked_files() -> list[Path]:
    """Collecting the other files would need packages that the GPU tests do not."""
    return [file for file in sorted(ROOT.glob("tests/**/test_*.py")) if re.search(r"mark\.gpu\b", file.read_text())]


def run_tests(job: Job, keyword: str) -> None:
    files = [str(file) for file in marked_files()]
    arguments = [*files, "-q", "-m", "gpu", "-k", keyword, "-p", "no:cacheprovider", f"--basetemp={job.scratch}/tests"]
    if importlib.util.find_spec("xdist"):
        arguments += ["-n", str(1 if job.is_rehearsal else WORKERS)]
    if job.is_rehearsal:
        arguments += ["-p", __name__]
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the workers share the GPU
    status = pytest.main(arguments, plugins=[Tally(job)])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        raise RuntimeError(f"pytest ended with status {int(status)}: {job.last_words()}")
    job.check("pytest finds no failure", status == pytest.ExitCode.OK)


def kernels(job: Job) -> None:
    run_tests(job, KERNEL_TESTS)


def steps(job: Job) -> None:
    run_tests(job, f"not {KERNEL_TESTS}")
