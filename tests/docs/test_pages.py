"""Every block of every page runs. Those that start Ray: tests/cluster/test_docs_on_ray.py."""

import re

import pytest
from support.doc_pages import PAGES, blocks_of, starts_ray
from support.doc_runner import run_page


def case(page):
    renders = any(
        re.search(r"walker|make_dmc\(|preset: dmc", block.text) for block in blocks_of(page)
    )
    return pytest.param(page, id=page.stem, marks=[pytest.mark.gl] if renders else [])


@pytest.mark.filterwarnings("ignore::gymreplay.formats.ConversionWarning")
@pytest.mark.parametrize("page", [case(page) for page in PAGES if not starts_ray(page)])
def test_the_page_runs(page, tmp_path):
    run_page(page, tmp_path)
