"""A pretrained encoder under sentence-transformers' trainer, for one process. An epoch ends in a short batch."""

import sys

import datasets
import torch
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer import evaluation, losses

data, output, loss, *checkpoint = sys.argv[1:]
still = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu", config_kwargs=still)
pairs = datasets.load_dataset(data)["train"].take(10)
evaluator = evaluation.EmbeddingSimilarityEvaluator(list(pairs["prompt"]), list(pairs["completion"]), range(10))
args = SentenceTransformerTrainingArguments(
    output,
    use_cpu=not torch.cuda.is_available(),
    num_train_epochs=2,
    per_device_train_batch_size=4,
    learning_rate=1e-3,
    adam_epsilon=1e-3,
    logging_steps=1,
    eval_strategy="epoch",
    save_steps=2,
    disable_tqdm=True,
)
trainer = SentenceTransformerTrainer(
    model, args, pairs, pairs.take(5), loss=getattr(losses, loss)(model), evaluator=evaluator
)
trainer.train(*checkpoint)
model.save(output)
print(trainer.state.global_step, "steps", model.encode(["a cat", "two dogs bark"])[:, :3].round(3).tolist())
