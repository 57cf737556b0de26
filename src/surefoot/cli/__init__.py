"""The command line."""

import gc
import importlib
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn, TextIO

from cyclopts import App, CycloptsError, Parameter, UnknownOptionError

from surefoot import __version__
from surefoot.core.errors import SurefootError, suggestion
from surefoot.report.output import TolerantStream, say

# Each command's module and function, which is imported only when it is called for.
_COMMANDS = {
    "train": ("train:train", "Train a policy and save it in a run folder."),
    "resume": ("train:resume", "Go on with a run from its latest checkpoint, or extend it."),
    "eval": ("policies:evaluate", "Score a saved policy."),
    "plot": ("plot:plot", "Draw learning curves and a diagnostics sheet."),
    "video": ("policies:video", "Film a saved policy."),
    "compare": ("compare:compare", "Run a grid of algorithms or settings over several seeds."),
    "export": ("policies:export", "Write a policy as ONNX or as a C header."),
    "import": ("import_model:import_model", "Convert a Stable-Baselines3 model to a policy file."),
    "bound": ("bound:bound", "Compute TRPO's bound exactly on a finite MDP."),
}


def run() -> NoReturn:
    """The `surefoot` program."""
    is_json = sys.stdout and any(word.partition("=")[0] == "--json" for word in sys.argv)
    if is_json:
        sys.stdout = _reserve_stdout()
    status = main()
    _drop_unwritten(sys.stdout)
    _drop_unwritten(sys.stderr)
    if is_json:
        sys.stdout = sys.stderr  # for an environment's exit handlers
    gc.freeze()  # Otherwise the exit spends 0.3 s on collecting the imported modules.
    sys.exit(status)


def _reserve_stdout() -> TextIO:
    """The only stream left to standard output. What C code or a child prints goes to stderr.

    This is never undone, because C's buffers and exit handlers write as the process ends.
    """
    reserved = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)
    return reserved


def _drop_unwritten(stream: TextIO) -> None:
    """Python would try again at exit to write what a stream has refused, and report that too."""
    tolerant = TolerantStream(stream)
    tolerant.flush()
    if isinstance(tolerant.error, OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 1 for an error, 2 for bad usage, 130 for Ctrl-C."""
    words = arguments or sys.argv[1:]
    app = app_for(words)
    try:
        with warnings.catch_warnings(), _tolerant_stdout() as output:
            warnings.showwarning = _show_warning
            _import_command(words)
            app(arguments, print_error=False, exit_on_error=False)
    except UnknownOptionError as error:  # The parser's own suggestion is misled by the dashes.
        flag = (error.token.keyword or error.token.value).partition("=")[0]
        known = (name for argument in error.argument_collection for name in argument.names)
        hint = suggestion(flag, (name for name in known if name[:2] == "--"), "See --help.")
        say(f"Error: Unknown option: {flag}. {hint}", to_stderr=True)
        return 2
    except (SurefootError, CycloptsError) as error:
        say(f"Error: {error}", to_stderr=True)
        return 1 if isinstance(error, SurefootError) else 2
    except KeyboardInterrupt:
        say("Interrupted.", to_stderr=True)
        return 130
    if output.error and not isinstance(output.error, BrokenPipeError):  # as when `head` has left
        say(
            f"Error: Cannot write to standard output ({output.error}). The command did its work, "
            "but its text is lost. Free some space, or send the output elsewhere.",
            to_stderr=True,
        )
    return 1 if output.error else 0


def _import_command(arguments: Sequence[str]) -> None:
    """Modules never become garbage, and searching them for it would add 0.1 s to the start."""
    if not (arguments and arguments[0] in _COMMANDS):
        return
    module = "surefoot.cli." + _COMMANDS[arguments[0]][0].partition(":")[0]
    if module not in sys.modules and gc.isenabled():
        gc.disable()
        try:
            importlib.import_module(module)
            gc.freeze()
        finally:
            gc.enable()


@contextmanager
def _tolerant_stdout() -> Iterator[TolerantStream]:
    """Within this, no print raises. A stream that an environment puts in its place is kept."""
    original, tolerant = sys.stdout, TolerantStream(sys.stdout)
    sys.stdout = tolerant
    try:
        yield tolerant
    finally:
        if sys.stdout is tolerant:
            tolerant.flush()
            sys.stdout = original


def app_for(arguments: Sequence[str]) -> App:
    """The parser. The command that is called for shows its own help, and the rest a summary."""
    wants_all = "--help-all" in arguments
    app = App(
        name="surefoot",
        help="Train and evaluate reinforcement-learning policies on Gymnasium environments.",
        version=__version__,
        help_flags=["--help", "-h", "--help-all"] if wants_all else ["--help", "-h"],
        help_format="plaintext",
        default_parameter=Parameter(negative=()),
        result_action="return_none",
        suppress_keyboard_interrupt=False,
    )
    for place, (name, (function, summary)) in enumerate(_COMMANDS.items()):
        options: dict[str, Any] = {} if name in arguments[:1] else {"help": summary}
        if name in ("train", "compare") and not wants_all:
            options["default_parameter"] = Parameter(show=False)
            options["help_epilogue"] = f"For every flag, run: surefoot {name} --help-all"
        app.command(f"surefoot.cli.{function}", name=name, sort_key=place, **options)
    return app


def _show_warning(message: Warning | str, *_where: Any, **_file: Any) -> None:
    from_gymnasium = str(message).removeprefix("\x1b[33mWARN: ").removesuffix("\x1b[0m")
    say(f"Warning: {from_gymnasium}", to_stderr=True)
