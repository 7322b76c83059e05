"""Nexa installed outside the checkout. Its dependencies are borrowed from this environment."""

import shutil
import sys
import sysconfig

import pytest
from helpers import ROOT, log, run

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_pretrain_runs_from(tmp_path, source):
    checkout, venv = tmp_path / "checkout", tmp_path / "venv"
    for name in run("git", "ls-files", cwd=ROOT).stdout.splitlines():
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, checkout / name)
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, checkout)
        target = next(tmp_path.glob("*.whl"))
    else:
        run(
            "bash",
            "-ec",
            "git init -q; git add .; git -c user.name=test -c user.email=test@example.org commit -qm test",
            cwd=checkout,
        )
        target = f"git+{checkout.as_uri()}"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    (next(venv.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    run(
        venv / "bin/python",
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--ignore-installed",
        target,
        cwd=tmp_path,
    )
    shutil.rmtree(checkout)
    assert str(venv) in run(venv / "bin/python", "-c", "import nexa_ds; print(nexa_ds.__file__)", cwd=tmp_path).stdout
    run(venv / "bin/nexa", "pretrain", "--stop-after", 2, cwd=tmp_path)
    run(venv / "bin/nexa", "dashboard", "runs/tiny", "--html", "page.html", cwd=tmp_path)
    assert len(log(tmp_path / "runs/tiny")) == 2
