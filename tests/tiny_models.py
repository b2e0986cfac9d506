"""Tiny random models of many families, as Hugging Face saves them."""

import json
from pathlib import Path

from toys import WORDS

SQUARE = {"height": 16, "width": 16}
CROPPED = {"size": {"shortest_edge": 20}, "crop_size": SQUARE}
BLOCKS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
BLOCKS |= {"intermediate_size": 32, "initializer_range": 0.3}
PATCHES = BLOCKS | {"image_size": 16, "patch_size": 4}
TEXT = BLOCKS | {"vocab_size": 5 + len(WORDS), "max_position_embeddings": 16, "pad_token_id": 1}
TEXT |= {"bos_token_id": 2, "eos_token_id": 3, "cls_token_id": 2, "sep_token_id": 3}
TOWERS = {"vision_config": PATCHES, "text_config": TEXT}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
NARROW = {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128}
TEXT_MODELS = {
    "bert": ("BertModel", TEXT),
    "roberta": ("RobertaModel", TEXT),
    "modernbert": ("ModernBertModel", TEXT | {"local_attention": 4}),
    "gpt2": ("GPT2Model", TEXT),
    "llama": ("LlamaForCausalLM", TEXT),
}
VIT, BIT = ("ViT", {"size": SQUARE}), ("Bit", CROPPED)
CLIP, SIGLIP = ("CLIP", CROPPED), ("Siglip", {"size": SQUARE})
CONVNEXT = "ConvNext", {"size": {"shortest_edge": 16}}
EFFICIENT = "EfficientNet", {"size": {"height": 64, "width": 64}, "image_std": [0.47] * 3}
IMAGE_MODELS = {
    "vit": ("ViTModel", PATCHES, *VIT),
    "vit_classifier": ("ViTForImageClassification", PATCHES, *VIT),
    "vit_mae": ("ViTMAEModel", PATCHES, *VIT),
    "dinov2": ("Dinov2Model", PATCHES, *BIT),
    "registers": ("Dinov2WithRegistersModel", PATCHES, *BIT),
    "beit": ("BeitModel", PATCHES, "Beit", {"size": SQUARE, "do_center_crop": False}),
    "clip": ("CLIPModel", TOWERS, *CLIP),
    "clip_tower": ("CLIPVisionModel", PATCHES, *CLIP),
    "clip_projected": ("CLIPVisionModelWithProjection", PATCHES, *CLIP),
    "siglip": ("SiglipModel", TOWERS, *SIGLIP),
    "siglip_tower": ("SiglipVisionModel", PATCHES, *SIGLIP),
    "convnext": ("ConvNextModel", STAGES | {"num_stages": 2}, *CONVNEXT),
    "resnet": ("ResNetModel", STAGES, *CONVNEXT),
    "efficientnet": ("EfficientNetModel", NARROW, *EFFICIENT),
}


def write(folder, kind, seed=0):
    """Saves a model of this kind, with its tokenizer or image processor."""
    import torch
    import transformers

    torch.manual_seed(seed)
    Path(folder).mkdir(exist_ok=True)
    if kind in TEXT_MODELS:
        name, sizes = TEXT_MODELS[kind]
        words = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
        vocab = {word: place for place, word in enumerate(words)}
        transformers.BertTokenizer(vocab=vocab, model_max_length=12).save_pretrained(folder)
    else:
        name, sizes, family, settings = IMAGE_MODELS[kind]
        settings = settings | {"image_processor_type": f"{family}ImageProcessor"}
        Path(folder, "preprocessor_config.json").write_text(json.dumps(settings))
    make = getattr(transformers, name)
    network = make(make.config_class(**sizes))
    # So that a norm that is left out shows, and a deep network's features depend on its inputs.
    for own in network.modules() if kind in IMAGE_MODELS else ():
        if isinstance(own, torch.nn.LayerNorm | torch.nn.BatchNorm2d):
            own.weight.data.uniform_(1.0, 2.0)
        if isinstance(own, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(own.weight)
    network.save_pretrained(folder)
    return str(folder)


def edit(folder, name, **settings):
    """Adds settings to one of a model's JSON files."""
    path = Path(folder, name)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))


def with_stages(source, folder, pooling="mean", dense=False, normalize=False, **settings):
    """Saves a model of texts with stages and settings of sentence-transformers."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    pool = modules.Pooling(16, pooling, include_prompt=settings.pop("include_prompt", True))
    stages = [modules.Transformer(source), pool]
    stages += [modules.Dense(pool.get_embedding_dimension(), 12)] * dense
    stages += [modules.Normalize()] * normalize
    SentenceTransformer(modules=stages, **settings).save(str(folder), create_model_card=False)
    return str(folder)
