"""`surefoot plot`."""

from surefoot.cli.flags import File
from surefoot.core.errors import SettingError
from surefoot.core.files import FIGURE_FORMATS, as_path, output_path
from surefoot.report.history import find_histories, grouped
from surefoot.report.output import say


def plot(*folders: str, out: File = "curves.png") -> None:
    """Draw learning curves and a diagnostics sheet, also while the runs are going.

    Runs that differ only in their seed become one line, with a band of ± one standard error.

    Args:
        folders: Run folders, or folders that hold some.
        out: A .png, .svg or .pdf for the curves. The sheet gets that name with -diagnostics added.
    """
    from surefoot.report import plots

    curves = output_path(out, *FIGURE_FORMATS)
    if not folders:
        raise SettingError("Name one or more run folders, as in: surefoot plot runs")
    groups = grouped(find_histories([as_path("A folder", folder) for folder in folders]))
    sheet = curves.with_stem(f"{curves.stem}-diagnostics")
    plots.draw_curves(groups, curves)
    plots.draw_diagnostics(groups, sheet)
    say(f"Drew {curves} and {sheet}")
