"""Trainer, accelerate, peft, the example and the benchmark on ranks that are processes."""

import sys

import fine_tuning_job
from support import run_checked


def test_scenarios(tmp_path):
    """One job runs all scenarios, since importing transformers takes longer than they do."""
    environment = {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    output = run_checked([sys.executable, fine_tuning_job.__file__], cwd=tmp_path, env=environment)
    passed = [line.removeprefix("passed ") for line in output.splitlines() if line.startswith("passed ")]
    assert passed == [function.__name__ for function in fine_tuning_job.SCENARIOS]
