"""Files are matched to models, and written from them, as every accepted release of their library would."""

import copy

import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close
from zoo import GROUPED, hub

from swaprt.loading.files import TensorFiles, list_tensors
from swaprt.loading.libraries import conventions_of


def llama(**more):
    return hub().LlamaForCausalLM(hub().LlamaConfig(**GROUPED | more))


def with_lora(base):
    import peft

    return peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))


def read_for(model, folder):
    found = conventions_of(model).converted(list_tensors(folder, TensorFiles()), folder)
    return {key: stored.read() for key, stored in found.items()}


def export(conventions, folder):
    tensors = {key: value for portion in conventions.portions() for key, value in portion.make(torch.clone).items()}
    save_file(tensors, folder / conventions.file, {"format": "pt"})
    conventions.describe(folder, {})


def test_the_base_models_prefix_is_added_and_removed(tmp_path):
    whole = llama(tie_word_embeddings=True)
    whole.save_pretrained(tmp_path / "whole")
    whole.model.save_pretrained(tmp_path / "base")
    assert_close(read_for(whole, tmp_path / "base"), dict(whole.state_dict()))
    assert_close(read_for(whole.model, tmp_path / "whole"), dict(whole.model.state_dict()))


def test_keys_that_the_library_renames(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hub().LlavaConfig(vision_config=hub().CLIPVisionConfig(**sizes), text_config=hub().LlamaConfig(**GROUPED))
    model = hub().LlavaForConditionalGeneration(config)
    model.save_pretrained(tmp_path)
    assert_close(read_for(model, tmp_path), dict(model.state_dict()))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("wrap", [lambda model: model, with_lora], ids=["plain", "adapted"])
def test_a_tie_that_was_lost_is_known(tied, wrap):
    model = llama(tie_word_embeddings=tied)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    ties = [(id(spare), id(kept)) for spare, kept in conventions_of(wrap(model)).ties()]
    assert ties == [(id(model.lm_head.weight), id(model.model.embed_tokens.weight))] * tied


def test_the_library_reads_a_merged_export(tmp_path):
    adapted = with_lora(llama())
    export(conventions_of(adapted).merged(), tmp_path)
    expected = copy.deepcopy(adapted).merge_and_unload().state_dict()
    assert_close(hub().AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), expected)


def test_an_adapter_is_read_with_the_base_that_it_names(tmp_path):
    llama(tie_word_embeddings=True).save_pretrained(tmp_path / "base")
    adapted = with_lora(hub().AutoModelForCausalLM.from_pretrained(tmp_path / "base"))
    adapted.save_pretrained(tmp_path / "adapter")
    assert_close(read_for(copy.deepcopy(adapted).to("meta"), tmp_path / "adapter"), dict(adapted.state_dict()))
