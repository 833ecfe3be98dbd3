"""MkDocs hooks. The manual links to `../examples/*.py`, so the site gets a page for each of those."""

import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parent.parent


def on_files(files, config):
    for path in sorted(ROOT.glob("examples/**/*.py")):
        name = path.relative_to(ROOT).as_posix()
        page = f"# `{name}`\n\n````python\n{path.read_text('utf-8')}````\n"
        files.append(File.generated(config, f"{name}.md", content=page, inclusion=InclusionLevel.NOT_IN_NAV))
    return files


def on_page_markdown(markdown, **_):
    return re.sub(r"\]\(\.\./(examples/[\w/]+\.py)\)", r"](\1.md)", markdown)
