"""The pages that start Ray, through the runner of tests/docs."""

import pytest
from support.doc_pages import PAGES, starts_ray
from support.doc_runner import run_page


@pytest.mark.parametrize("page", list(filter(starts_ray, PAGES)), ids=lambda page: page.stem)
def test_the_page_runs_on_ray(page, cluster, tmp_path, monkeypatch):
    import ray

    monkeypatch.setenv("RAY_ADDRESS", cluster.address)  # The page's ray.init() then joins it.
    try:
        run_page(page, tmp_path)
    finally:
        ray.shutdown()
