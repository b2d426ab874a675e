"""`weights=` gives a model on the meta device what `from_pretrained` would, and exports have its files' tensors."""

import contextlib
import copy

import architectures
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from zoo import hub

from swaprt.loading.files import list_tensors
from swaprt.loading.libraries import conventions_of
from swaprt.loading.source import Source
from swaprt.model.anatomy import Anatomy

TASKS = "CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "MASKED_LM", "SPEECH_SEQ_2_SEQ"
pytestmark = pytest.mark.filterwarnings("ignore", "error:.*start at random")


def reopened(name, kind, folder):
    """A tiny model, saved there and loaded again. Or None."""
    for config in architectures.configs(name):
        with contextlib.suppress(Exception):
            with torch.device("meta"):
                if kind._from_config(copy.deepcopy(config)).num_parameters() > architectures.LARGEST:
                    continue
            kind._from_config(config).float().save_pretrained(folder)
            return kind.from_pretrained(folder)
    return None


def filled(model, folder):
    anatomy = Anatomy(model)
    source = Source(anatomy, 0, conventions_of(model))
    source.use(folder, folder, list_tensors(folder, source.files))
    if source.settle_ties([]):
        return filled(model, folder)
    source.fill_buffers()
    values = {own: source.make(own) if own.tensor.is_meta or source.has(own) else own.tensor for own in anatomy.states}
    return {name: value for state, value in values.items() for name in state.names}


def matches(name, class_name, folder):
    """False if it does not shrink. If it differs, this raises."""
    import accelerate

    kind = getattr(hub(), class_name, None)
    if kind is None or (whole := reopened(name, kind, folder)) is None:
        return False
    expected = dict([*whole.named_parameters(remove_duplicate=False), *whole.named_buffers(remove_duplicate=False)])
    for empty in (torch.device("meta"), accelerate.init_empty_weights()):
        with empty:
            model = kind._from_config(copy.deepcopy(whole.config)).float()
        assert_close(filled(model, folder), expected, equal_nan=True, check_dtype=False, msg=lambda m: f"{name}: {m}")
        assert model.num_parameters() == whole.num_parameters()
    exported = {k: v for portion in conventions_of(whole).portions() for k, v in portion.make(torch.clone).items()}
    saved = load_file(folder / "model.safetensors")
    assert_close({key: exported.get(key) for key in saved}, saved, equal_nan=True, msg=lambda m: f"{name}: {m}")
    return True


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind"), [("marian", "MarianMTModel"), ("musicflamingo", "MusicFlamingoForConditionalGeneration")]
)
def test_tensors_that_are_computed_and_not_saved(tmp_path, name, kind):
    assert matches(name, kind, tmp_path)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_all_language_models(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # some configurations name a pretrained part
    tables = [getattr(hub().models.auto.modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES") for task in TASKS]
    pairs = [(kind, name) for table in tables for name, kind in table.items() if isinstance(kind, str)]
    names = dict(reversed(pairs))  # a class's first name is its own
    assert sum(matches(name, kind, tmp_path / kind) for kind, name in names.items()) >= 280
