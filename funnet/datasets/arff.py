"""Weka's ARFF format, as the CSV that it nearly is."""

import re
from pathlib import Path


def is_arff(content: bytes) -> bool:
    return bool(re.search(rb"(?im)^ *@attribute\s", content[: 2**16]))


def as_csv(text: str, path: Path) -> list[str]:
    """A line for each of the file's. The header takes the place of `@data`, and the lines above are blank."""
    names, rows = [], []
    for line in text.split("\n"):
        line = re.sub(r"""(?<![^\s,])'((?:[^'"\\]|\\.)*)'""", r'"\1"', line.strip())
        if attribute := re.match(r'(?i)@attribute\s+(".*?"|[^\s{]+)', line):
            names.append(attribute[1])
        elif line.startswith("{"):
            raise ValueError(f"{path} is a sparse ARFF file; save its table as CSV")
        is_row = not line.startswith(("@", "%"))
        rows.append(line if is_row else ",".join(names) if line.lower().startswith("@data") else "")
    return rows
