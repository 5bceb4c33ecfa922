import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

import armlite

ROOT = Path(__file__).parents[1]
PLUGINS = sorted(path.parent for path in ROOT.glob("plugins/*/pyproject.toml"))


@pytest.mark.parametrize("project", [ROOT, *PLUGINS], ids=["armlite", *(path.name for path in PLUGINS)])
def test_each_distribution_builds_as_a_typed_wheel_with_all_its_files(project, tmp_path):
    package = ROOT / "armlite_core/armlite" if project == ROOT else project / project.name
    # The wheel is built from the source distribution, so both are tested.
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, project], check=True)
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    names = set(zipfile.ZipFile(wheel).namelist())
    files = [path for path in package.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    assert {name for name in names if ".dist-info/" not in name} == {
        path.relative_to(package.parent).as_posix() for path in files
    }
    assert f"{package.name}/py.typed" in names
    assert any(name.endswith("/LICENSE") for name in names)


def test_the_package_knows_its_version():
    assert armlite.__version__ == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
