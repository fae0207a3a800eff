"""Print what gramfit and the named extras require, one a line, leaving out gramfit itself."""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text("utf-8"))[
    "project"
]


def requirements(extras):
    for extra in extras:
        if extra not in project["optional-dependencies"]:
            sys.exit(f"no extra {extra!r}; there are {', '.join(project['optional-dependencies'])}")
        for line in project["optional-dependencies"][extra]:
            own = re.fullmatch(r"gramfit\[(.*)\]", line)
            yield from requirements(own[1].split(",")) if own else [line]


print(*sorted({*project["dependencies"], *requirements(sys.argv[1:])}), sep="\n")
