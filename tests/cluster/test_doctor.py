"""Hostfiles and `nexa doctor`."""

import pytest
from helpers import (
    ROOT,
    nexa,
)

from nexa_ds.doctor.checks import check_node, read_hostfile
from nexa_ds.errors import InputError


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\ufeffa slots=1", "byte-order mark"),
        ("a slots=1\nb slot=2", ":2:"),
        ("a slots=1\na slots=1", "twice"),
        ("# a", "no host"),
    ],
)
def test_hostfile_mistakes(tmp_path, content, message):
    (tmp_path / "hosts").write_text(content)
    with pytest.raises(InputError, match=message):
        read_hostfile(tmp_path / "hosts")
    assert sum(read_hostfile(ROOT / "hostfiles/two-nodes.example").values()) == 16


def test_doctor(tmp_path):
    assert "GB/s over 2 ranks" in nexa("doctor", cwd=tmp_path).stdout
    assert "does not exist" in nexa("doctor", "--hostfile", tmp_path / "typo", status=1).stdout
    node = {
        "versions": {"deepspeed": "0.19.0"},
        "gpus": ["A100"] * 2,
        "bf16": True,
        "flash_problem": "broken",
        "unlinked": [[0, 1]],
        "sees_marker": True,
    }
    found = {one.topic: one.status for one in check_node("n", 4, node, node["versions"], tmp_path)}
    assert [found[f"n: {topic}"] for topic in ("versions", "devices", "flash-attn", "peer-to-peer")] == [
        "FAIL",
        "FAIL",
        "warn",
        "warn",
    ]
