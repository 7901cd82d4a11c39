"""check_card.py's staging and report, on workers that pass, fail, crash and hang as told."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from benchmarks.gpu import session, stages, tables
from benchmarks.gpu.report import ROOT, Report, anonymous
from gpu import check_card

# Its arguments are its tasks, and each is named for what it does.
WORKER = """
import functools, os, signal, sys, time, types
from benchmarks.gpu.serving import serve

faults = []
def synchronize():
    if faults:
        raise RuntimeError("CUDA error: an illegal memory access")
cuda = types.SimpleNamespace(is_initialized=lambda: True, memory_reserved=int)
cuda.synchronize = synchronize
sys.modules["torch"] = types.SimpleNamespace(cuda=cuda)

def run(name):
    synchronize()
    if name == "raise": raise ValueError("no good")
    if name == "poison": faults.append(name)
    if name == "crash": os.kill(os.getpid(), signal.SIGSEGV)
    if name == "hang": time.sleep(600)
    if name == "orphan":
        os.kill(os.getppid(), int(os.environ["SIGNAL"]))
        time.sleep(5)
    if name == "race": print("========= Error: Race reported between Write access")
    if name == "differ": return {"result": "failed", "message": "differs", "error": 0.5}
    return {"result": "passed"}

serve({name: functools.partial(run, name) for name in sys.argv[1:]})
if "late-race" in sys.argv: run("race")
sys.exit("bad-exit" in sys.argv)
"""


def worker(*tasks):
    return [sys.executable, "-S", "-c", WORKER, *tasks]


def on_disk(folder):
    return json.loads((folder / "report.json").read_text())


@pytest.fixture
def run(tmp_path):
    """Runs stages in turn, and returns what the report says of the last."""

    def run_stages(*all_stages):
        report = Report(tmp_path, [stage.name for stage in all_stages], False)
        rounds = [session.Round(1, [stage]) for stage in all_stages]
        session.share_time(report, rounds, time.monotonic() + 600)
        return on_disk(tmp_path)["stages"][all_stages[-1].name]

    return run_stages


@pytest.mark.parametrize("workers", [1, 3])
def test_a_task_that_fails_in_any_way_loses_no_other(run, workers):
    tasks = ["a", "raise", "b", "poison", "c", "crash", "d"]
    stage = run(stages.Stage("s", worker(*tasks), "log", workers))
    assert (stage["result"], stage["passed"], stage["done"], stage["tasks"]) == ("FAILED", 4, 7, 7)
    assert {task: tables.headline(text) for task, text in stage["failures"].items()} == {
        "raise": "ValueError: no good",
        "poison": "RuntimeError: CUDA error: an illegal memory access",
        "crash": f"crashed: the process died of {signal.strsignal(signal.SIGSEGV)}",
    }


def test_a_task_that_hangs_says_where(run):
    stage = run(stages.Stage("s", worker("hang", "a"), "log", patience=1))
    assert stage["passed"] == 1
    assert stage["failures"]["hang"].startswith("hung") and "in run" in stage["failures"]["hang"]


@pytest.mark.parametrize(
    ("command", "task", "said"),
    [
        (["no-such-program"], "(starting a worker)", "no-such-program"),
        ([sys.executable, "-S", "-c", "import no_such"], "(starting a worker)", "no_such"),
        (worker("bad-exit"), "(ending a worker)", "status 1"),
        (worker("a", "race", "b"), "race", "Race reported"),
        (worker("late-race"), "(ending a worker)", "Race reported"),
    ],
)
def test_what_a_sanitizer_can_do_to_fail(run, command, task, said):
    stage = run(stages.Stage("s", command, "log", complaint=check_card.COMPLAINT))
    assert stage["result"] == "FAILED" and list(stage["failures"]) == [task]
    assert said in stage["failures"][task]


def test_only_what_gave_a_result_is_timed(run, tmp_path):
    first = stages.Stage("first", worker("a", "raise", "crash", "differ"), "log")
    stage = run(first, stages.Stage("second", first.command, "log", after=first))
    assert (stage["tasks"], stage["passed"], list(stage["failures"])) == (2, 1, ["differ"])


def test_a_stage_that_runs_out_of_time_goes_on_at_its_next_turn(tmp_path, monkeypatch):
    report, stage = Report(tmp_path, ["s"], False), stages.Stage("s", worker("a", "hang"), "log")
    state = report.data["stages"]["s"]
    with monkeypatch.context() as patch:
        patch.setattr(stages, "is_past", lambda end: not end or state["in_progress"] == ["hang"])
        stage.run(report, 1)
    assert (state["result"], state["in_progress"]) == ("UNFINISHED", ["hang"])
    assert not report.finish() and stage.has_work()
    stage.command = [*worker("a", "hang")[:3], WORKER.replace("600", "0"), "a", "hang"]
    stage.run(report, time.monotonic() + 600)
    assert (state["passed"], state["in_progress"]) == (2, []) and report.finish()


def test_rounds_share_the_time_and_the_unfinished_get_the_rest(monkeypatch):
    clock, turns = [0], []
    monkeypatch.setattr(session, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(session, "is_past", lambda deadline: clock[0] >= deadline)

    def taking(name, seconds):
        needs = [seconds]

        def run(_, deadline):
            turns.append((name, used := min(needs[0], deadline - clock[0])))
            clock[0] += used
            needs[0] -= used

        return [SimpleNamespace(run=run, has_work=lambda: needs[0] > 0, after=None)]

    rounds = [session.Round(2, taking("tests", 900)), session.Round(1, taking("timings", 60))]
    session.share_time(None, rounds, 500)
    assert turns == [("tests", 150), ("timings", 60), ("tests", 290)]


@pytest.mark.parametrize(
    ("number", "state"), [(signal.SIGKILL, "running"), (signal.SIGTERM, "FAILED")]
)
def test_a_run_that_is_cut_short_leaves_its_results(tmp_path, number, state):
    supervisor = (
        "import sys; from benchmarks.gpu.session import *\n"
        "run = Session(parser_for('', 's').parse_args(sys.argv[1:3]), {'s': ('s',)})\n"
        "run.run([Stage('s', sys.argv[3:], 'log')]); sys.exit(run.finish())"
    )
    command = [sys.executable, "-S", "-c", supervisor, "--logs", tmp_path]
    command += worker("a", "raise", "orphan", "b")
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"SIGNAL": str(int(number))})
    stage = on_disk(tmp_path)["stages"]["s"]
    assert done.returncode and on_disk(tmp_path)["result"] != "passed"
    assert (stage["passed"], stage["tasks"], stage["in_progress"]) == (1, 4, ["orphan"])
    assert stage["result"] == state
    for name in ("summary.txt", "log.log"):
        assert "no good" in (tmp_path / name).read_text()


def test_tests_are_served_one_case_of_each_first(run, tmp_path):
    files = {
        "test_needs_extra": "import no_such_extra",
        "test_broken": "1 / 0",
        "test_some": "import pytest\n"
        "@pytest.mark.parametrize('n', [1, 2])\n"
        "def test_cases(n): assert n == 1, 'not one'\n"
        "def test_extra(): import no_such_extra\n"
        "def test_own(): import benchmarks.no_such\n"
        "def test_skip(): pytest.skip('no second card')",
    }
    for name, text in files.items():
        (tmp_path / f"{name}.py").write_text(text)
    stage = run(stages.Stage("s", [*check_card.PYTEST, str(tmp_path)], "log"))
    assert stage["passed"] == 1
    assert stage["skips"] == {"no_such_extra is not installed": 2, "Skipped: no second card": 1}
    failed = [tables.headline(text).partition(":")[0] for text in stage["failures"].values()]
    assert failed == ["ZeroDivisionError", "ModuleNotFoundError", "AssertionError"]


def test_the_tables(tmp_path):
    report = Report(tmp_path, ["s"], False)
    for task, outcome in [
        ("timing | conv | sparseengine", dict(result="failed", error=0.5)),
        ("timing | conv | sparseengine", dict(result="passed", ms=0.25, card_ms=0.125)),
        ("timing | conv | torch", dict(result="passed", ms=12.0)),
        ("timing | conv | spconv", dict(result="failed")),
        ("sweep | layer | rule", dict(result="passed", shape="warps=8", ms=0.5, card_ms=0.3)),
        ("sweep | layer | warps=4", dict(result="passed", ms=0.6, card_ms=0.2)),
        ("sweep | layer | stages=3", dict(result="failed", error=1.0, ms=0.1, card_ms=0.1)),
        ("sweep | layer | stages=7", dict(result="skipped", message="OutOfResources")),
    ]:
        report.add("s", task, outcome, "log", "")
    text = (tmp_path / "summary.txt").read_text()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()]
    assert ["conv", "0.250 DIFFERS", "0.125", "12.0", "FAILED"] in rows
    assert ["layer", "2/4", "warps=8", "0.300", "warps=4", "0.200"] in rows


def test_the_report_names_no_folder_of_the_user():
    text = f"{ROOT}/a.py {sys.prefix}/lib {Path.home()}/b /tmp/pytest-of-ann/c"
    assert anonymous(text) == "./a.py <python>/lib ~/b /tmp/pytest-of-user/c"


def test_racecheck_names_every_kernel_whose_threads_share_memory():
    source = "".join(path.read_text() for path in (ROOT / "csrc").rglob("*.cu*"))
    launched = set(re.findall(r"(\w+)<<<", source))
    assert launched - {"for_each_kernel", "unpack"} == set(check_card.BLOCK_KERNELS)


@pytest.mark.slow
def test_the_build_reads_no_metadata_and_outlives_a_failing_nvcc(tmp_path, monkeypatch):
    for name in ("csrc", "sparseengine"):
        (tmp_path / name).mkdir()
    for name in ("setup.py", "build_cuda.py", "build_zig.py"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "pyproject.toml").write_text("[project]\nlicense = 77")
    (tmp_path / "csrc/one.cpp").write_text("int one() { return 1; }")
    pytest.importorskip("pybind11")
    monkeypatch.setenv("CUDACXX", "false")
    report = Report(tmp_path / "logs", ["build"], False)
    assert check_card.build(SimpleNamespace(report=report, deadline=float("inf")), tmp_path)
    assert list(tmp_path.glob("sparseengine/_C.*"))
    assert report.data["machine"]["cuda_module"] == "not built"


def check(folder, *options):
    command = [sys.executable, ROOT / "tests/gpu/check_card.py", "--logs=logs", *options]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    return done, on_disk(folder / "logs")


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a card")
def test_without_a_card_it_says_so(tmp_path):
    done, report = check(tmp_path)
    assert done.returncode == 1 and "No GPU" in done.stdout
    assert (report["result"], report["stages"]["build"]["result"]) == ("FAILED", "not run")


@pytest.mark.slow
def test_a_rehearsal_gives_no_times(tmp_path):
    pytest.importorskip("triton", minversion="3.7")
    done, report = check(tmp_path, "--rehearse", "--sweep", "--stages=timings", "--rows=depthwise")
    assert done.returncode == 0, done.stdout
    assert report["rehearsal"] and tables.REHEARSAL in done.stdout and report["figures"]
    assert not any("ms" in name for entry in report["figures"].values() for name in entry)
