"""An AArch64 Python under qemu-user, put together from Debian's packages and wheels the first time it is needed."""

import compileall
import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import platformdirs

REPOSITORY = Path(__file__).resolve().parents[1]
PROJECTS = {
    REPOSITORY: REPOSITORY / "armlite_core",
    **{folder: folder for folder in (REPOSITORY / "plugins" / name for name in ("armlite_cpu", "armlite_neon"))},
}
"""The folder of each distribution that the emulated Python sees, and where its package is imported from."""

CORES = {"cortex-a53": 0xD03, "cortex-a72": 0xD08, "cortex-a76": 0xD0B, "max,sme=off": 0xD4F}
"""qemu's name for each core, and the part number that it is given in /proc/cpuinfo."""

WHEELS = ("flatbuffers", "llvmlite", "msgspec", "platformdirs", "pluggy", "pydantic")


def lacking():
    """Why there can be no emulator on this machine, or `None`."""
    absent = [tool for tool in ("qemu-aarch64", "apt-get", "dpkg") if not shutil.which(tool)]
    return f"emulating AArch64 takes Debian or Ubuntu with qemu-user; there is no {absent[0]}" if absent else None


class Emulator:
    """Each wheel has the version that is installed beside the running Python, but for NumPy.

    The emulated Python is the distribution's, which may be too old for that NumPy.
    """

    def __init__(self, extra_wheels=()):
        requirements = ["numpy", *(f"{name}=={version(name)}" for name in (*WHEELS, *extra_wheels))]
        key = hashlib.sha256(repr(requirements).encode() + Path(__file__).read_bytes()).hexdigest()[:12]
        self.home = platformdirs.user_cache_path("armlite-tests", ensure_exists=True) / f"aarch64-{key}"
        self.system, self.site = self.home / "system", self.home / "site"
        with open(self.home.with_suffix(".lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (self.home / "complete").exists():
                shutil.rmtree(self.home, ignore_errors=True)
                self._unpack_system()
                self._install_wheels(requirements)
                self._describe_projects()
                self._describe_cores()
                self._compile_modules()
                (self.home / "complete").touch()

    @property
    def python(self):
        return (self.system / "usr/bin/python3").resolve()

    def command(self, core, *qemu_options, path=None):
        """What starts Python on one of `CORES`. It imports from `path`, by default armlite and all that it needs."""
        path = os.pathsep.join(map(str, path or (*PROJECTS.values(), self.site)))
        settings = (f"PYTHONHOME={self.system / 'usr'}", f"PYTHONPATH={path}", "OPENBLAS_NUM_THREADS=1")
        return [
            *("qemu-aarch64", "-cpu", core, "-L", str(self._root(core)), *qemu_options),
            *(word for setting in settings for word in ("-E", setting)),
            *("-U", "OPENBLAS_CORETYPE", str(self.python), "-s"),
        ]

    def _root(self, core):
        return self.home / "roots" / core.partition(",")[0]

    def _unpack_system(self):
        """apt gets a state of its own, so this needs no root and leaves the machine's packages alone."""
        state = self.home / "apt"
        for folder in ("lists", "archives"):
            (state / folder / "partial").mkdir(parents=True)
        (state / "status").touch()
        settings = {
            "APT::Architecture": "arm64",
            "APT::Architectures": "arm64",
            "APT::Sandbox::User": _run("id", "-un").strip(),
            "Dir::State::Lists": state / "lists",
            "Dir::State::status": state / "status",
            "Dir::Cache": state,
        }
        apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
        _run(*apt, "update")
        _run(*apt, "install", "--yes", "--download-only", "--no-install-recommends", "python3", "libstdc++6")
        for package in (state / "archives").glob("*.deb"):
            _run("dpkg", "--extract", package, self.system)
        shutil.rmtree(state)
        if not (self.system / "lib").exists():
            (self.system / "lib").symlink_to("usr/lib")

    def _install_wheels(self, requirements):
        if shutil.which("uv"):
            installer = ["uv", "pip", "install", "--python", sys.executable]
            installer += ["--python-platform", "aarch64-manylinux_2_36"]
        else:
            installer = [sys.executable, "-m", "pip", "install", "--no-compile", "--platform=manylinux2014_aarch64"]
            installer += [f"--platform=manylinux_2_{minor}_aarch64" for minor in range(17, 37)]
        release = self.python.name.removeprefix("python")
        _run(*installer, "--python-version", release, "--only-binary", ":all:", "--target", self.site, *requirements)

    def _describe_projects(self):
        """The sources are used where they are, but backends are found through installed entry points."""
        for folder in PROJECTS:
            project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
            record = self.site / f"{project['name'].replace('-', '_')}-{project['version']}.dist-info"
            record.mkdir()
            (record / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
            backends = project.get("entry-points", {}).get("armlite.backends", {})
            lines = ["[armlite.backends]", *(f"{name} = {module}" for name, module in backends.items())]
            (record / "entry_points.txt").write_text("\n".join(lines))

    def _describe_cores(self):
        """Some releases of qemu pass on the host's /proc/cpuinfo, from which other runtimes choose their kernels."""
        for core, part in CORES.items():
            root = self._root(core)
            (root / "proc").mkdir(parents=True)
            for name in ("lib", "usr"):
                (root / name).symlink_to(self.system / name)
            facts = {"Features": "fp asimd", "CPU implementer": "0x41", "CPU architecture": 8, "CPU variant": "0x0"}
            facts |= {"CPU part": hex(part), "CPU revision": 1}
            text = "".join(f"{name}\t: {value}\n" for name, value in facts.items())
            (root / "proc/cpuinfo").write_text("".join(f"processor\t: {n}\n{text}\n" for n in range(os.cpu_count())))

    def _compile_modules(self):
        """Bytecode is the same on every machine, and is made many times faster outside the emulator."""
        if self.python.name == f"python3.{sys.version_info.minor}":
            unused = re.compile(r"/(tests?|f2py|distutils|lib2to3|pydoc_data|v1)/")
            for folder in (self.system / "usr/lib" / self.python.name, self.site):
                compileall.compile_dir(folder, rx=unused, quiet=2)


def _run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"could not set up the emulator: {' '.join(done.args)}\n{done.stderr}")
    return done.stdout
