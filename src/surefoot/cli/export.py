"""`surefoot export`."""

from surefoot.api import showing
from surefoot.api.policies import load
from surefoot.cli.options import File
from surefoot.core.files import as_path
from surefoot.report.text import printable


def export(path: str, /, *, out: File = "policy.onnx") -> None:
    """Write a policy as one ONNX graph, from raw observations to actions within their space.

    Parameters
    ----------
    path
        A policy file, or a run folder for its best policy.
    out
        The .onnx file to write.
    """
    showing.export(load(path), as_path("out", out))
    print(printable(f"Wrote {out}"))
