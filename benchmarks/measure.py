"""Measures the wall time, CPU time and peak memory of a command in a subprocess."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_gb: float
    output: str
    cpu_seconds: float

    def parse_last_line(self) -> Any:
        return json.loads(self.output.splitlines()[-1])

    def __str__(self) -> str:
        return f"{self.seconds:.0f} s, {self.peak_gb:.1f} GB"


def run_python(*arguments: object) -> Measurement:
    start = time.monotonic()
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{output}\nCommand failed with wait status {status}: {command}")
    cpu_seconds = usage.ru_utime + usage.ru_stime
    return Measurement(time.monotonic() - start, usage.ru_maxrss * 1024 / 1e9, output, cpu_seconds)


def run_mmsmile(*arguments: object) -> Measurement:
    return run_python("-m", "mmsmile", *arguments)
