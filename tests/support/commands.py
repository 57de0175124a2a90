"""Running `scenetag` as a user does, in a process of its own."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

INSTALLED = Path(sys.executable).with_name("scenetag")


class Commands:
    def __init__(self, directory, program=INSTALLED, **environment):
        self.directory = directory
        self.program = program
        self.environment = environment
        self.started = []

    def _build_process_options(self, environment):
        merged = {**os.environ, **self.environment, **environment}
        return {"env": {name: str(value) for name, value in merged.items()}, "cwd": self.directory, "text": True}

    def __call__(self, *arguments, status=0, stdin="", **environment):
        command = [self.program, *arguments]
        result = subprocess.run(command, input=stdin, capture_output=True, **self._build_process_options(environment))
        assert result.returncode == status, result.stdout + result.stderr
        return result

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)

    def sql(self, query):
        return self.json("sql", query)

    def run_expecting_error(self, *arguments, **environment):
        """Returns the single stderr line of a command that exits with status 1."""
        result = self(*arguments, status=1, **environment)
        assert result.stdout == ""
        (line,) = result.stderr.splitlines()
        return line

    def start(self, *arguments, **environment):
        """Starts the command in the background. stdout and stderr go to the file `process.log`."""
        log = self.directory / f"{arguments[0]}-{len(self.started)}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                [self.program, *arguments],
                stdout=output,
                stderr=output,
                start_new_session=True,
                # A shell that runs the tests in the background leaves Ctrl-C ignored.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
                **self._build_process_options(environment),
            )
        process.log = log
        self.started.append(process)
        return process

    def close(self):
        for process in self.started:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            print(process.log.read_text())  # pytest shows it if the test failed.
