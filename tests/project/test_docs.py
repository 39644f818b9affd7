import doctest
import re

import pytest
from support.cli import output
from support.pages import BUCKET_PAGE, HEAVY_PAGE, PAGES, ROOT, blocks, commands, page_runner, run_page


@pytest.fixture(scope="module")
def run_with_torch_loaded():
    with page_runner() as run:
        yield run


def test_the_readme_runs_in_a_new_interpreter(tmp_path):
    done = run_page(PAGES[0], tmp_path)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES[1:] if blocks(page, "python") and page not in (HEAVY_PAGE, BUCKET_PAGE)],
    ids=lambda page: page.relative_to(ROOT / "docs").as_posix(),
)
def test_a_page_runs(page, tmp_path, run_with_torch_loaded, monkeypatch):
    """First its Python, then its commands. Where it shows a command's output, that is what comes, but for `...`."""
    done = run_with_torch_loaded(page, tmp_path)
    assert done.returncode == 0, done.stderr
    monkeypatch.chdir(tmp_path / "empty")
    for arguments, shown in commands(page):
        printed = output(*arguments)
        assert not shown or doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS), printed


def test_links_lead_somewhere():
    links = [
        (page, link) for page in PAGES for link in re.findall(r"\]\(([^)\s]+)\)", page.read_text(encoding="utf-8"))
    ]
    assert links
    for page, link in links:
        if "://" not in link:
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name} links to {link}"
            if anchor.startswith("memmapdict."):  # an entry of the API, which `mkdocs build` checks in full
                assert f"::: memmapdict.{anchor.split('.')[1]}" in target.read_text(encoding="utf-8"), link
            elif anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
                assert anchor in [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_api_pages_name_all_that_is_public():
    """`mkdocs build` goes on to check that each of their members has an entry."""
    promised = (ROOT / "tests" / "project" / "api.txt").read_text(encoding="utf-8")
    public = set(re.findall(r"^(?:md\.|returned: |memmapdict\.integrations\.\w+\.)(\w+)", promised, re.M))
    pages = "".join(page.read_text(encoding="utf-8") for page in PAGES if page.parent.name == "api")
    assert sorted(re.findall(r"^::: \S+\.(\w+)$", pages, re.M)) == sorted(public)
