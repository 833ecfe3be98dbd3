"""Draw the manual's diagrams, from the code on its pages and from the source's imports.

It needs Graphviz, and for the screenshot Chromium and Playwright.
"""

import contextlib
import io
import re
import shutil
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

from funnet.utils.display import Picture

ROOT = Path(__file__).resolve().parent.parent
PICTURES = ROOT / "docs" / "pictures"


@contextlib.contextmanager
def running(page):
    """Run a page's code in an empty folder. Its files last until the block ends."""
    code = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL)
    with tempfile.TemporaryDirectory() as room, contextlib.chdir(room):
        with contextlib.redirect_stdout(io.StringIO()):
            exec("".join(code), {})
        yield


def render(saved, name):
    """Draw a DOT file that a page has saved."""
    Picture(Path(saved).read_text("utf-8")).save(PICTURES / name)


def screenshot(page, step):
    """A picture of a `step_through` page at one of its steps, in a PNG file beside it."""
    flags = "disable-background-networking", "disable-component-update", "disable-sync", "disable-quic"
    with sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=shutil.which("chromium"), args=[f"--{flag}" for flag in (*flags, "no-first-run")]
        )
        tab = browser.new_page(viewport={"width": 1180, "height": 760})
        tab.goto(page.as_uri())
        for _ in range(step - 1):
            tab.keyboard.press("ArrowRight")
        tab.screenshot(path=page.with_suffix(".png"))


if __name__ == "__main__":
    with running("graphs.md"):
        render("graph.dot", "graph.png")
    with running("inspecting.md"):
        render("net.dot", "diagram.png")
        shutil.copy("steps.html", PICTURES / "stepper.html")
    screenshot(PICTURES / "stepper.html", step=6)
    with running("combinators.md"):
        render("gated.dot", "gated.png")
