"""How far a copy's answers move: python benchmarks/fingerprints/divergence.py [MODEL...]

It prints the KL divergence from the pretrained model to each of three copies at the default
strength, in nats an image or a token. A model without classes gets the softmax of its features.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
import transformers
from sklearn.datasets import load_sample_images
from torchvision.transforms import v2

import fedseal
from fedseal.fingerprints.folder import KeeperFolder

sys.path.append(str(Path(__file__).parents[2] / "examples"))
from texts import labelled_sentences

SEEDS = (11, 12, 13)


def photographs(count=32):
    """Crops of scikit-learn's two photographs."""
    crop = v2.RandomResizedCrop(224, scale=(0.1, 1))
    normalise = v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    images = [torch.tensor(image).permute(2, 0, 1) / 255 for image in load_sample_images().images]
    return torch.stack([normalise(crop(images[number % 2])) for number in range(count)])


def sentences(name, count=24):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = [text for text, _ in labelled_sentences(count, ("numpy", "torch"), 0)]
    ids = tokenizer(" ".join(texts), verbose=False, add_special_tokens=False).input_ids
    return tokenizer, torch.tensor(ids[: len(ids) // 32 * 32][:512]).view(-1, 32)


def timm_classifier(name):
    model, images = timm.create_model(f"hf-hub:{name}", pretrained=True), photographs()
    return model, lambda: model(images)


def classifier(name):
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    images = photographs(16)
    return model, lambda: model(images).logits


def image_encoder(name):
    model, images = transformers.AutoModel.from_pretrained(name), photographs(16)
    return model, lambda: model(images).pooler_output


def causal(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="auto")
    ids = sentences(name)[1]
    return model, lambda: model(ids).logits


def masked(name):
    model, (tokenizer, ids) = (
        transformers.AutoModelForMaskedLM.from_pretrained(name),
        sentences(name),
    )
    hidden = torch.rand(ids.shape) < 0.15
    ids = torch.nn.functional.pad(ids.masked_fill(hidden, tokenizer.mask_token_id), (1, 1))
    ids[:, 0], ids[:, -1] = tokenizer.cls_token_id, tokenizer.sep_token_id
    return model, lambda: model(ids).logits[:, 1:-1][hidden]


def text_to_text(name):
    model, ids = transformers.AutoModelForSeq2SeqLM.from_pretrained(name), sentences(name)[1]
    return model, lambda: model(ids, labels=ids.roll(1, 0)).logits


def speech(name):
    """The sound is synthetic: gliding harmonics in noise. The text is unrelated prose."""
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    time = np.arange(80_000) / 16_000
    noise = np.random.default_rng(0).normal(0, 0.02, (2, len(time)))
    sounds = [
        own
        + sum(np.sin(2 * np.pi * k * pitch * (time + time**2 / 20)) / k / 9 for k in range(1, 9))
        for pitch, own in zip((110, 190), noise)
    ]
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(name)
    features = extractor(sounds, sampling_rate=16_000, return_tensors="pt").input_features
    ids = sentences(name)[1][:8].reshape(2, -1)
    return model, lambda: model(features, labels=ids).logits


MODELS = {
    "timm/resnet18.a1_in1k": timm_classifier,
    "timm/resnet50.a1_in1k": timm_classifier,
    "google/vit-base-patch16-224": classifier,
    "facebook/dinov2-small": image_encoder,
    "openai/whisper-tiny": speech,
    "google-t5/t5-small": text_to_text,
    "google-bert/bert-base-uncased": masked,
    "HuggingFaceTB/SmolLM2-135M-Instruct": causal,
    "microsoft/resnet-50": classifier,
    "openai/whisper-base": speech,
    "google/flan-t5-small": text_to_text,
    "FacebookAI/roberta-base": masked,
    "openai-community/gpt2": causal,
}


@torch.no_grad()
def measure(name):
    torch.manual_seed(0)
    model, answers = MODELS[name](name)
    unmarked = {key: tensor.clone() for key, tensor in model.eval().state_dict().items()}
    model.float()  # copies keep the published precision, and are run in full
    before, found = answers().log_softmax(-1), []
    with tempfile.TemporaryDirectory() as folder:
        keeper = fedseal.Fingerprinter(folder, secret=b"divergence")
        for seed in SEEDS:
            model.load_state_dict(keeper.issue(unmarked, to=f"seed-{seed}"))
            after = answers().log_softmax(-1)
            found.append(float((before.exp() * (before - after)).sum(-1).mean()))
        (issued,) = KeeperFolder(folder).models.values()
    strength = max(issued.marking.scales.values())
    print(f"{name}: strength {strength}, KL", *(f"{kl:.4f}" for kl in found), flush=True)


if __name__ == "__main__":
    for given in sys.argv[1:] or MODELS:
        measure(given)
