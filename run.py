"""Runs the project in its own environment, which it sets up in .venv on first use.

python run.py test [PYTEST ARGUMENTS]    the tests
python run.py lint                       ruff and mypy
python run.py ARGUMENTS                  python -m experiments ARGUMENTS

Its JAX is for the CPU. Put `--accelerator cuda12`, `cuda13` or `tpu` first, once, to add another.
"""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent


def environment() -> Path:
    """The interpreter in .venv, with the locked packages installed."""
    home, lock = ROOT / ".venv", ROOT / "requirements.lock"
    python = home / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    installed = home / lock.name
    if not (installed.exists() and installed.read_bytes() == lock.read_bytes()):
        print(f"Installing {lock.name} into {home} ...", file=sys.stderr, flush=True)
        venv.create(home, with_pip=True, symlinks=os.name != "nt")
        options = ["--quiet", "--no-deps", "--no-compile", "--requirement", str(lock)]
        subprocess.run([python, "-m", "pip", "install", *options], check=True)
        shutil.copy(lock, installed)
    return python


def main(arguments: list[str]) -> None:
    python = environment()

    def module(*command: str, cwd: Path | None = ROOT) -> None:
        # pip compiled nothing, so without a cache each new process would compile JAX's source.
        cache = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(ROOT / ".venv/bytecode")}
        env = os.environ | cache | {"PYTHONPATH": str(ROOT)}
        subprocess.run([python, "-m", *command], cwd=cwd, env=env, check=True)

    match arguments:
        case ["--accelerator", "cuda12" | "cuda13" | "tpu" as kind, *rest]:
            module("pip", "install", "--quiet", "--constraint", "requirements.lock", f"jax[{kind}]")
            if rest:
                main(rest)
        case ["--accelerator", *_]:
            sys.exit("error: --accelerator takes cuda12, cuda13 or tpu.")
        case ["test", *rest]:
            module("pytest", "--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal", *rest)
        case ["lint"]:
            module("ruff", "check")
            module("ruff", "format", "--check")
            module("mypy")
        case _:
            module("experiments", *arguments, cwd=None)


if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("optax_lbfgs needs Python 3.11 or later.")
    try:
        main(sys.argv[1:])
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
    except KeyboardInterrupt:
        sys.exit(130)
