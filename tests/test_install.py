"""Prefold as users install it. The dependencies are borrowed from this environment, to spare the download."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pyarrow.parquet as pq
import pytest

ROOT = Path(__file__).parents[1]
WHERE = "import pipeline, prefold_native; print(pipeline.__file__, prefold_native.__file__, sep='\\n')"


def call(*command, cwd=None):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_demo_runs_outside_and_inside_the_checkout(tmp_path):
    """The wheel is built from git, as `pip install git+URL` builds it. So one build tests both ways to install."""
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, f"git+{ROOT.as_uri()}")
    (target,) = tmp_path.glob("*.whl")
    venv.create(tmp_path / "env", with_pip=True)
    python, (site,) = tmp_path / "env/bin/python", tmp_path.glob("env/lib/*/site-packages")
    call(python, "-m", "pip", "install", "--no-deps", target)
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    for folder, package_in in ((tmp_path, site), (ROOT, ROOT)):
        package, native = map(Path, call(python, "-c", WHERE, cwd=folder).splitlines())
        assert (package.parent.parent, native.parent) == (package_in, site)
        result = tmp_path / f"result-{folder.name}"
        call(python, "-m", "pipeline", f"output.path={result}", cwd=folder)
        for row in pq.read_table(result / "data.parquet").to_pylist()[:3]:
            assert f"| {row['ticket']} | {row['generated_text'].strip()} |" in (ROOT / "README.md").read_text()
    assert "report.html" in call(python, "-m", "pipeline.report", result, cwd=tmp_path)
