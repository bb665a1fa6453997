"""transformers' own classes at a tiny size, with random weights, saved as a user's folder."""

from functools import cache

import torch
import transformers as hf

from boxrt.hub.registry import BUNDLED

WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] . a red dog chases the foot ##ball in park".split()  # noqa: SIM905
LAYERS = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
VISION = LAYERS | {"image_size": 16, "patch_size": 8}


def _saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return str(folder)


def _words():
    return hf.BertTokenizer(vocab={word: number for number, word in enumerate(WORDS)})


def _clip_images():
    return hf.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)


def clip(folder):
    tokenizer = hf.CLIPTokenizer.from_pretrained(BUNDLED["shapes"] / "tokenizer")
    text = LAYERS | {"vocab_size": len(tokenizer), "max_position_embeddings": 24}
    text |= {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    model = hf.CLIPModel(hf.CLIPConfig(text_config=text, vision_config=VISION, projection_dim=8))
    return _saved(folder, model, hf.CLIPProcessor(_clip_images(), tokenizer))


def llava(folder):
    """It can say only "dog"."""
    tokenizer = _words()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image>"]})
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**VISION),
        text_config=hf.LlamaConfig(**LAYERS, vocab_size=len(tokenizer), eos_token_id=None),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    model = hf.LlavaForConditionalGeneration(config)
    model.generation_config.suppress_tokens = [
        token for word, token in tokenizer.vocab.items() if word != "dog"
    ]
    template = "{% for part in messages[0].content %}{{ part.text or '<image>' }} {% endfor %}"
    processor = hf.LlavaProcessor(
        _clip_images(),
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=template,
    )
    return _saved(folder, model, processor)


def grounding_dino(folder):
    backbone = hf.SwinConfig(
        embed_dim=8, depths=[1] * 4, num_heads=[1] * 4, window_size=2, out_indices=[2, 3, 4]
    )
    config = hf.GroundingDinoConfig(
        backbone_config=backbone,
        text_config=hf.BertConfig(**LAYERS, vocab_size=len(WORDS)),
        d_model=32,
        num_queries=4,
        max_text_len=32,
        encoder_layers=1,
        decoder_layers=2,
        encoder_ffn_dim=16,
        decoder_ffn_dim=16,
    )
    images = hf.GroundingDinoImageProcessorPil(size={"shortest_edge": 128, "longest_edge": 256})
    model = hf.GroundingDinoForObjectDetection(config)
    return _saved(folder, model, hf.GroundingDinoProcessor(images, _words()))


def sam2(folder):
    backbone = hf.Sam2HieraDetConfig(
        hidden_size=8,
        image_size=[64, 64],
        blocks_per_stage=[1] * 4,
        embed_dim_per_stage=[8, 16, 32, 64],
        num_attention_heads_per_stage=[1] * 4,
        window_size_per_stage=[4, 2, 2, 2],
        global_attention_blocks=[],
    )
    vision = hf.Sam2VisionConfig(
        backbone_config=backbone,
        backbone_channel_list=[64, 32, 16, 8],
        backbone_feature_sizes=[[16, 16], [8, 8], [4, 4]],
    )
    config = hf.Sam2VideoConfig(
        vision_config=vision,
        prompt_encoder_config={"image_size": 64},
        mask_decoder_config={"mlp_dim": 16},
        image_size=64,
        memory_attention_num_layers=1,
        memory_attention_feed_forward_hidden_size=16,
        memory_attention_rope_feat_sizes=[4, 4],
        memory_fuser_num_layers=1,
    )
    return _saved(folder, hf.Sam2VideoModel(config))


@cache  # TorchScript allows one definition of a method per process
def _build_i3d():
    module = torch.jit.ScriptModule()
    module.define("""
def forward(self, x, rescale: bool, resize: bool, return_features: bool):
    assert x.shape[1] == 3 and x.max() > 1
    return x.mean((2, 3, 4))
""")
    return module


def save_i3d(path):
    """A TorchScript file with I3D's signature, whose features are the mean of each channel."""
    _build_i3d().save(str(path))
    return path
