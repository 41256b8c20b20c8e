"""Tests of the model registry when a save is interrupted."""

import errno
import os

import pytest

from blepos.application.model_registry import ModelMetadata, ModelRegistry


def install_model(registry, content):
    registry.activate_model(registry.add_model(content, ModelMetadata()))


@pytest.fixture
def registry(tmp_path):
    registry = ModelRegistry(tmp_path / "site.model")
    install_model(registry, b"first")
    install_model(registry, b"second")
    return registry


@pytest.mark.parametrize("successful_write_count", range(4))
def test_full_disk_while_saving_is_not_a_restore(registry, monkeypatch, successful_write_count):
    results, replace = iter(range(successful_write_count)), os.replace

    def replace_until_full(*arguments):
        if next(results, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        replace(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace_until_full)
        with pytest.raises(OSError, match="No space"):
            install_model(registry, b"third")
    assert [(m.number, m.in_use, m.restored) for m in registry.list_models()] == [
        (2, True, None),
        (1, False, None),
    ]
    install_model(registry, b"fourth")
    assert [(m.number, m.result.replaced) for m in registry.list_models()[:2]] == [(3, 2), (2, 1)]


def test_restore_is_remembered_across_an_interrupted_save(registry):
    registry.activate_model(registry.get_model_path(1))
    registry.add_model(b"third", ModelMetadata())
    assert [(m.number, bool(m.restored)) for m in registry.list_models()] == [(2, False), (1, True)]
