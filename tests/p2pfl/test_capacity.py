from types import SimpleNamespace

import psutil
import pytest

import p2pfl
from p2pfl import capacity


@pytest.mark.parametrize(("limit", "expected"), [("max", 2**34), (2**63 - 4096, 2**34), (2**31, 2**31)])
def test_a_container_has_the_smaller_of_its_limit_and_the_hosts_memory(
    limit, expected, monkeypatch, tmp_path
):
    (tmp_path / "limit").write_text(f"{limit}\n")
    monkeypatch.setattr(capacity, "LIMIT_FILES", (tmp_path / "absent", tmp_path / "limit"))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=2**34))
    assert capacity.memory_bytes() == expected


def test_a_run_that_fits_the_host_but_not_its_container_is_refused(monkeypatch, tmp_path):
    (tmp_path / "limit").write_text(str(psutil.Process().memory_info().rss + 2**29))
    monkeypatch.setattr(capacity, "LIMIT_FILES", (tmp_path / "limit",))
    with pytest.raises(p2pfl.BadInput, match=r"need about 1\.0 GiB"):
        p2pfl.simulate(nodes=128, model={"hidden": [1000, 1000]}, out=tmp_path / "run")
