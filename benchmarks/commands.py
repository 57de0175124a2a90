"""Time `--help`, `status` and `sql` as whole processes. Each of the last two starts and stops the embedded Postgres.

python -m benchmarks.commands --photos 1000000 --redoing 0.5
"""

import argparse
import json
import resource
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from sqlalchemy import text

from benchmarks.rescan import SCENETAG, isolate_environment, populate_ledger
from scenetag.pipeline.db.connections import open_database
from scenetag.pipeline.settings import Settings

COMMANDS = (["--help"], ["status"], ["sql", "select uri from photos limit 10"])


def measure_command(arguments, directory):
    def get_children_cpu_seconds():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    started_at, cpu_before = time.monotonic(), get_children_cpu_seconds()
    subprocess.run([SCENETAG, *arguments], cwd=directory, check=True, stdout=subprocess.DEVNULL)
    return {"seconds": time.monotonic() - started_at, "own_cpu_seconds": get_children_cpu_seconds() - cpu_before}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--photos", type=int, default=10_000, help="The library's size.")
    parser.add_argument("--redoing", type=float, default=0, help="The fraction of photos pending for a new model.")
    parser.add_argument("--repeats", type=int, default=7, help="Medians are reported.")
    options = parser.parse_args()
    report = {"photos": options.photos, "redoing": options.redoing}
    with tempfile.TemporaryDirectory() as directory:
        isolate_environment(Path(directory), "http://127.0.0.1:1")
        with open_database(Settings()) as database:
            populate_ledger(database, options.photos)
            with database.open_connection() as connection:
                connection.execution_options(isolation_level="AUTOCOMMIT")
                redo = "UPDATE ledger.files SET status = 'pending', redo = true WHERE id <= :count"
                connection.execute(text(redo), {"count": int(options.redoing * options.photos)})
                connection.execute(text("VACUUM ANALYZE ledger.files"))
        for arguments in COMMANDS:
            _first, *runs = (measure_command(arguments, directory) for _ in range(1 + options.repeats))
            report[arguments[0]] = {name: round(statistics.median(run[name] for run in runs), 2) for name in runs[0]}
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
