"""Every Python sample runs, a page at a time, and every link leads somewhere."""

import re
import runpy
import sys
from pathlib import Path
from types import ModuleType

import pytest

from tests.support.streams import call_reply, text_reply

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("README*.md"), *ROOT.glob("docs/*.md")])
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def samples(page):
    """Each Python block, behind blank lines that make its line numbers the page's."""
    text = page.read_text("utf-8")
    blocks = (block for block in FENCED.finditer(text) if block[1] == "python")
    return ["\n" * text.count("\n", 0, block.start(2)) + block[2] for block in blocks]


def calls_the_first_tool_once(body):
    if "tools" not in body or body["messages"][-1]["role"] == "tool":
        return text_reply("It rains.")
    function = body["tools"][0]["function"]
    return call_reply(function["name"], dict.fromkeys(function["parameters"]["properties"], "Oslo"))


@pytest.mark.parametrize("page", [page for page in PAGES if samples(page)], ids=lambda page: page.name)
def test_the_samples_run(page, server, tmp_path, monkeypatch):
    server.respond = calls_the_first_tool_once
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    monkeypatch.chdir(tmp_path)
    module = ModuleType("sample")
    monkeypatch.setitem(sys.modules, "sample", module)
    for sample in samples(page):
        exec(compile(sample, str(page), "exec"), vars(module))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text("utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", FENCED.sub("", page.read_text("utf-8"))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_reference_is_current():
    written = runpy.run_path(str(ROOT / "docs/reference.py"))["page"]()
    assert (ROOT / "docs/reference.md").read_text("utf-8") == written, "Run python docs/reference.py"
