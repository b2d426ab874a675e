"""Three tiny jobs for LLaMA-Factory, which need no network.

python llama_factory.py FOLDER
llamafactory-cli train FOLDER/lora.yaml  # or qlora.yaml, or dpo.yaml
"""

import json
import random
import sys
from pathlib import Path

import tokenizers
import torch
import transformers
import yaml

WORDS = [f"w{number}" for number in range(100)]
EXAMPLES = 64
SETTINGS = {
    "do_train": True,
    "finetuning_type": "lora",
    "lora_target": "all",
    "lora_rank": 4,
    "lora_dropout": 0.0,
    "template": "default",
    "cutoff_len": 64,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 4,
    "learning_rate": 0.01,
    "max_steps": 4,
    "save_steps": 2,
    "logging_steps": 1,
    "use_cpu": True,
    "bf16": False,
    "fp16": False,
    "seed": 0,
    "report_to": "none",
    "overwrite_output_dir": True,
}
JOBS = {
    "lora": {"stage": "sft", "dataset": "sft"},
    "qlora": {"stage": "sft", "dataset": "sft", "quantization_bit": 4, "quantization_method": "bnb"},
    "dpo": {"stage": "dpo", "dataset": "dpo", "pref_loss": "sigmoid", "pref_beta": 0.1},
}
COLUMNS = {"prompt": "instruction", "chosen": "chosen", "rejected": "rejected"}
DATASETS = {"sft": {"file_name": "sft.json"}, "dpo": {"file_name": "dpo.json", "ranking": True, "columns": COLUMNS}}


def write_model(folder: Path) -> None:
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    vocabulary = {word: index for index, word in enumerate([*special.values(), "Human", "Assistant", ":", *WORDS])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, special["unk_token"]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    inputs = ["input_ids", "attention_mask"]
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, model_input_names=inputs, **special)
    wrapped.save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=len(vocabulary),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=128,
        pad_token_id=wrapped.pad_token_id,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        transformers.LlamaForCausalLM(config).save_pretrained(folder)


def write_data(folder: Path) -> None:
    generator = random.Random(0)

    def rows(*columns: str) -> list[dict[str, str]]:
        return [{column: sentence() for column in columns} for _ in range(EXAMPLES)]

    def sentence() -> str:
        return " ".join(generator.choices(WORDS, k=generator.randint(3, 12)))

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "sft.json").write_text(json.dumps([row | {"input": ""} for row in rows("instruction", "output")]))
    (folder / "dpo.json").write_text(json.dumps([row | {"input": ""} for row in rows(*COLUMNS.values())]))
    (folder / "dataset_info.json").write_text(json.dumps(DATASETS))


def prepare(folder: str | Path) -> dict[str, Path]:
    """Returns each job's YAML file by its name. A job writes to `folder/output/<name>`."""
    folder = Path(folder).resolve()
    write_model(folder / "model")
    write_data(folder / "data")
    inputs = {"model_name_or_path": str(folder / "model"), "dataset_dir": str(folder / "data")}
    files = {name: folder / f"{name}.yaml" for name in JOBS}
    for name, file in files.items():
        file.write_text(yaml.safe_dump(inputs | SETTINGS | JOBS[name] | {"output_dir": str(folder / "output" / name)}))
    return files


if __name__ == "__main__":
    prepare(sys.argv[1])
