"""Installs conda-forge packages: `python conda_installer.py PREFIX [--progress] SPEC...`.

It runs as a child process, so an interrupt ends py-rattler's native threads and the caller may have its own event loop.
"""

import argparse
import asyncio
import shutil
import sys
from pathlib import Path

import rattler


async def install_packages(prefix: Path, specs: list[str], *, show_progress: bool) -> None:
    """Installed files are hard links into the download cache, which is private to `prefix` and then removed."""
    cache_directory = prefix / ".downloads"
    records = await rattler.solve(
        ["conda-forge"],
        specs,
        gateway=rattler.Gateway(cache_dir=cache_directory),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=cache_directory / "packages", show_progress=show_progress)
    shutil.rmtree(cache_directory)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path)
    parser.add_argument("specs", nargs="+")
    parser.add_argument("--progress", action="store_true")
    options = parser.parse_args()
    try:
        asyncio.run(install_packages(options.prefix.absolute(), options.specs, show_progress=options.progress))
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:  # py-rattler's exceptions share no base class.
        print(error)  # To stdout, which the caller captures; stderr carries the progress bars.
        sys.exit(1)
