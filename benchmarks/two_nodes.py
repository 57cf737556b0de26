"""A real Ray cluster of two nodes, in a network namespace that has only loopback.

Ray looks up its own address and asks for cloud metadata, so it gets no route out. The namespace of
process ids ends every one of its processes with the script.
"""

import fcntl
import os
import secrets
import shutil
import signal
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

ADDRESS = "127.0.0.1:6379"
ISOLATED = [
    *["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"],
    *["--map-root-user"] * (os.geteuid() != 0),
]
_SET_FLAGS, _UP = 0x8914, 0x1


def can_isolate() -> bool:
    trial = [*ISOLATED, "true"]
    return (
        bool(shutil.which("unshare")) and not subprocess.run(trial, capture_output=True).returncode
    )


class Cluster:
    """A head and a second node, each with one CPU and a working directory of its own."""

    def __init__(self, folder: Path) -> None:
        if os.getpid() != 1:
            raise SystemExit(f"Run this under: {' '.join(ISOLATED)}")
        with socket.socket() as handle:
            fcntl.ioctl(handle, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
        os.environ |= {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_TMPDIR": str(folder),
        }
        self._start(folder / "head", "--head", "--port=6379", "--include-dashboard=false")
        self._second = self._start(folder / "node", f"--address={ADDRESS}")

    def lose_second_node(self) -> None:
        os.killpg(self._second.pid, signal.SIGKILL)

    def _start(self, folder: Path, *flags: str) -> subprocess.Popen:
        folder.mkdir(parents=True)
        command = [Path(sys.executable).with_name("ray"), "start", "--block", *flags]
        command += ["--node-ip-address=127.0.0.1", "--num-cpus=1", "--num-gpus=0"]
        command += ["--object-store-memory=100000000", "--disable-usage-stats"]
        with (log := folder / "log").open("w") as output:
            unbuffered = os.environ | {"PYTHONUNBUFFERED": "1"}
            node = subprocess.Popen(
                command, cwd=folder, env=unbuffered, stdout=output, stderr=output, process_group=0
            )
        while "Ray runtime started" not in log.read_text():
            if node.poll() is not None:
                raise SystemExit(log.read_text())
            time.sleep(0.1)
        return node
