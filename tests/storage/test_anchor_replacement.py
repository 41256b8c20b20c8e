"""Tests of the `replaces` key of an anchor in `site.toml`."""

import numpy as np
import pytest
from msgspec.structs import replace

from blepos.errors import InputError
from blepos.storage.config import Config
from blepos.storage.site import read_site
from tests.support import DEMO_MODEL, DEMO_SITE, run_pipeline, simulate_walk


def test_last_anchor_in_replacement_chain_inherits_position_name_and_model(tmp_path, demo_model):
    original_id, original_anchor = next(iter(demo_model.site.anchors.items()))
    replacement_toml = (
        f'\n[anchors.second]\nreplaces = "{original_id}"\n[anchors.third]\nreplaces = "Second"\n'
    )
    (path := tmp_path / "site.toml").write_text(DEMO_SITE.read_text() + replacement_toml)
    site, model = Config(model=str(DEMO_MODEL), site=str(path)).load_site_and_model()
    assert site.anchors["third"] == replace(original_anchor, replaces="Second")
    assert len(site.anchors) == len(demo_model.site.anchors)

    reports = simulate_walk(demo_model.site, lambda _: (2, 2), 3, np.random.default_rng(0))
    (key,) = set(demo_model.anchors) - set(model.anchors)
    renamed_reports = [replace(r, anchor="third") if r.anchor == key else r for r in reports]
    assert run_pipeline(model, renamed_reports) == run_pipeline(demo_model, reports) != []


@pytest.mark.parametrize(
    ("anchors", "cause"),
    [
        ('a.replaces = "a"', "leads back"),
        ('a.replaces = "b"\nb.replaces = "a"\nc.replaces = "b"', "leads back|that one too"),
        ('a.replaces = "c"\nb.replaces = "C"', "that one too"),
    ],
)
def test_cyclic_or_duplicate_replacement_is_rejected(tmp_path, anchors, cause):
    (path := tmp_path / "site.toml").write_text(f'name = ""\n[anchors]\n{anchors}')
    with pytest.raises(InputError, match=cause):
        read_site(path)
