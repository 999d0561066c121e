"""The `sennit` command, as a process."""

import pytest

from harness import curve, run_sennit, write_config

pytestmark = pytest.mark.usefixtures("workspace")


def test_two_ranks_train_as_one_does():
    run_sennit("train", write_config(), "run.dir=one")
    run_sennit("train", "run.yaml", "-n", "2", "run.dir=two")
    one, two = ([line["loss"] for line in curve(run)] for run in ("one", "two"))
    assert two == pytest.approx(one, rel=1e-5)
    assert one[-1] < one[0]
