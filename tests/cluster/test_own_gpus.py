import subprocess

import pytest

from jaxlm.cluster.own_gpus import share_of, visible_gpus


@pytest.mark.parametrize(
    ("views", "shares"),
    [
        (["abcd", "efgh"], [None, None]),  # --gpus-per-task=4: each task numbers its own from 0
        (["abcd", "abcd", "efgh", "efgh"], [[0, 1], [2, 3], [0, 1], [2, 3]]),
        (["abc", "abc"], [[0, 1], [2]]),
        (["a", "a"], [None, None]),
        (["", ""], [None, None]),
    ],
)
def test_only_processes_that_see_the_same_gpus_share_them_out(views, shares):
    assert [share_of([list(view) for view in views], index) for index in range(len(views))] == shares


@pytest.mark.gpu
def test_the_uuids_are_those_of_nvidia_smi():
    listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=True).stdout
    assert visible_gpus() and all(identity in listed for identity in visible_gpus())
