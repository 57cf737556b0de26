"""The kinds of flag that commands share. Values stay text, so the settings' own kinds read them."""

from typing import Annotated

from cyclopts import Parameter

Count = Annotated[str | None, Parameter(metavar="N")]
File = Annotated[str | None, Parameter(metavar="FILE")]
Id = Annotated[str | None, Parameter(metavar="ID")]
Json = Annotated[str | None, Parameter(metavar="JSON")]
Name = Annotated[str | None, Parameter(metavar="NAME")]
Text = Annotated[str | None, Parameter(metavar="TEXT")]
Switch = Annotated[bool, Parameter(show_default=False)]
