"""RobWE on a Hugging Face classifier: python examples/text_classifier.py FOLDER [--lora]

It needs the huggingface extra, and downloads MiniLM (90 MB). The model learns which of four
packages a sentence of documentation is from.
"""

import sys
from pathlib import Path

from peft import LoraConfig, get_peft_model
from texts import PACKAGES, labelled_sentences
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

import fedseal

NAME = "sentence-transformers/all-MiniLM-L6-v2"
folder, with_lora = Path(sys.argv[1]), "--lora" in sys.argv
tokenizer = AutoTokenizer.from_pretrained(NAME)
rows = [{**tokenizer(text), "label": label} for text, label in labelled_sentences(each=45)]
model = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=len(PACKAGES))
if with_lora:
    model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS"))

federation = {"fraction": 1.0, "rounds": 1, "batch_size": 20, "head_epochs": 20}
summary = fedseal.run(
    {"federation": {**federation, "optimizer": "adamw", "lr": 2e-3 if with_lora else 3e-4}},
    folder,
    model=model,
    datasets=[rows[:60], rows[60:120]],
    test=rows[120:],
    collate_fn=DataCollatorWithPadding(tokenizer),
)
print(f"Accuracy: {summary['accuracy_global']:.0%}")

own = fedseal.export(folder, client=0, out=folder / "client-0.safetensors")
for client in (0, 1):
    print(fedseal.verify(own, folder / f"keys/client-{client}.key"))
