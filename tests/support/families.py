"""Tiny random models of the papers' families, in each layout, with what their own code would answer."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from peft import LoraConfig, get_peft_model
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.nn import functional
from torchvision import transforms

from support import native, vocabularies
from support.oracle import hand_token
from support.tiny import WIDTH, make_adapter, randomize
from support.vocabularies import HAND

LLM = {
    "hidden_size": WIDTH,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 512,
    "max_position_embeddings": 2048,
}
TOWER = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CLIP = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
HALVES = (0.5,) * 3, (0.5,) * 3
INTERN = (
    "你是书生·万象，英文名是InternVL，"
    + "是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。"
)
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
HELPFUL = "You are a helpful assistant."


@dataclass
class Case:
    model: Path
    adapter: Path
    pixels: Callable
    """From pictures."""
    run: Callable
    """From pixels, a hand token or None for each frame, and a question; to marked ids and logits."""

    @torch.inference_mode()
    def answer(self, pixels, joints, text):
        weights = load_file(self.adapter / "keypoint_adapter.safetensors")
        hands = [None if each is None else hand_token(weights, each) for each in joints]
        ids, logits = self.run(torch.as_tensor(pixels), hands, text)
        return ids, logits.numpy()


def chat(system, user):
    turns = [("system", system), ("user", user)]
    return (
        "".join(f"<|im_start|>{who}\n{text}<|im_end|>\n" for who, text in turns) + "<|im_start|>assistant\n"
    )


def stretched(size, statistics):
    steps = [
        transforms.Resize((size, size), Image.BICUBIC),
        transforms.ToTensor(),
        transforms.Normalize(*statistics),
    ]
    return lambda pictures: torch.stack([transforms.Compose(steps)(Image.fromarray(p)) for p in pictures])


def tuned(model, **settings):
    wrapped = get_peft_model(model, LoraConfig(**settings))
    for tensor in wrapped.parameters():
        if tensor.requires_grad:
            tensor.data += torch.randn_like(tensor) * 0.05
    return wrapped.eval()


def run_pieces(llm, tokenize, pieces):
    """A piece is text, or a marker with its rows. Neighbouring texts are tokenized as one."""
    ids, rows, text = [], [], ""
    for piece in [*pieces, (0, [])]:
        if isinstance(piece, str):
            text += piece
            continue
        words, text = tokenize(text) if text else [], ""
        ids += words + [piece[0]] * len(piece[1])
        rows += [*llm.get_input_embeddings().weight[words], *piece[1]]
    return ids, llm(inputs_embeds=torch.stack(rows)[None]).logits[0, -1]


def run_hf(model, tokenizer, text, visual_id, hands, **pixels):
    ids, hand_id = tokenizer(text, return_tensors="pt")["input_ids"], tokenizer.convert_tokens_to_ids(HAND)

    def place_hands(_, __, rows):
        for at, token in zip((ids[0] == hand_id).nonzero(), [h for h in hands if h is not None], strict=True):
            rows[0, at] = token

    with model.get_input_embeddings().register_forward_hook(place_hands):
        logits = model(input_ids=ids, **pixels).logits[0, -1]
    return [{visual_id: -1, hand_id: -2}.get(each, each) for each in ids[0].tolist()], logits


def hand_pieces(number, token, before="\n", after="\n"):
    return [] if token is None else [f"{before}Keypoint-{number}: ", (-2, [token]), after]


def internvl_hf(folder, key_bias=None, size=56, patch=7, **llm):
    """`key_bias` goes to one query and key channel of each head, which turns slowly."""
    names = {
        "start_image_token": "<img>",
        "end_image_token": "</img>",
        "context_image_token": "<IMG_CONTEXT>",
    }
    tokenizer = vocabularies.qwen(extra_special_tokens=names | {"video_token": "<video>"})
    config = hf.InternVLConfig(
        vision_config={**TOWER, "image_size": size, "patch_size": patch, "attention_bias": True},
        text_config={"model_type": "qwen2", **LLM, **llm},
        image_token_id=tokenizer.context_image_token_id,
        tie_word_embeddings=False,
    )
    model = randomize(hf.InternVLForConditionalGeneration(config))
    for layer in model.model.language_model.layers if key_bias else ():
        layer.self_attn.q_proj.bias[15::32] = layer.self_attn.k_proj.bias[15::32] = key_bias
    model.save_pretrained(folder / "model")
    real = {"size": {"height": size, "width": size}, "image_mean": IMAGENET[0], "image_std": IMAGENET[1]}
    video = hf.InternVLVideoProcessor(**real)
    image, tokens = hf.GotOcr2ImageProcessor(**real), (size // patch // 2) ** 2
    processor = hf.InternVLProcessor(image, tokenizer, video, image_seq_length=tokens)
    processor.save_pretrained(folder / "model")
    adapter = make_adapter(folder / "adapter", hint={"frame_label": "Frame{number}: "})
    tuned(model, r=4, lora_alpha=8, target_modules=[*PROJECTIONS, "fc1"]).save_pretrained(adapter)

    def run(pixels, hands, text):
        blank = np.zeros((len(pixels), 9, 9, 3), np.uint8)
        ids = processor(text=chat(INTERN, f"<video>\n{text}"), videos=[blank])["input_ids"][0]
        *frames, tail = tokenizer.decode(ids).split("</img>\n")
        labels = [f"Keypoint-{n}: {HAND}\n" * (each is not None) for n, each in enumerate(hands, 1)]
        whole = "".join(f"{frame}</img>\n{label}" for frame, label in zip(frames, labels, strict=True)) + tail
        return run_hf(model, tokenizer, whole, config.image_token_id, hands, pixel_values=pixels)

    return Case(folder / "model", adapter, lambda p: video(np.stack(p))["pixel_values_videos"][0], run)


def internvl_original(folder, lora="native", qwen3=False):
    """`lora` is the trainer's own, or a PEFT adapter on the whole model."""
    rope = {"rope_theta": 1e6, "rope_scaling": {"factor": 2.0, "rope_type": "dynamic", "type": "dynamic"}}
    rope = {"rope_theta": 1e6, "rope_scaling": None, "head_dim": 64} if qwen3 else rope
    kind = hf.Qwen3ForCausalLM if qwen3 else hf.Qwen2ForCausalLM
    llm = kind(kind.config_class(**LLM, **json.loads(json.dumps(rope))))
    model = randomize(native.InternVlChat(llm, 64, 128, 2, 2, 56, 7))
    adapter, saved, ranks = make_adapter(folder / "adapter"), folder / "model", {}
    vision = ["attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2"]
    if lora == "native":
        model.vision_model = tuned(model.vision_model, r=2, lora_alpha=4, target_modules=vision)
        model.language_model = tuned(
            llm, r=4, lora_alpha=8, target_modules=PROJECTIONS, task_type="CAUSAL_LM"
        )
        ranks = {"use_backbone_lora": 2, "use_llm_lora": 4}
    saved.mkdir()
    save_file(model.state_dict(), saved / "model.safetensors")
    if lora == "peft":
        tuned(model, r=4, lora_alpha=2, use_dora=True, target_modules=vision + PROJECTIONS).save_pretrained(
            adapter
        )
    tower = {**TOWER, "image_size": 56, "patch_size": 7, "qkv_bias": True, "qk_normalization": False}
    config = {
        "model_type": "internvl_chat",
        "auto_map": {"AutoConfig": "configuration_internvl_chat.InternVLChatConfig"},
        "vision_config": {
            **tower,
            "norm_type": "layer_norm",
            "model_type": "intern_vit_6b",
            "num_experts": 8,
        },
        "llm_config": {**LLM, **rope, "architectures": [kind.__name__], "sliding_window": None},
        **{
            "select_layer": -1,
            "ps_version": "v2",
            "force_image_size": 56,
            "template": "internvl2_5",
            **ranks,
        },
    }
    (saved / "config.json").write_text(json.dumps(config))
    vocabularies.save_slow(tokenizer := vocabularies.qwen("<img>", "</img>", "<IMG_CONTEXT>"), saved)

    def run(pixels, hands, text):
        opening, closing = chat(INTERN, "@" + text).split("@")
        frames = [
            [f"Frame-{n}: <img>", (-1, tokens), "</img>\n", *hand_pieces(n, hand, before="")]
            for n, (tokens, hand) in enumerate(zip(model.see(pixels), hands, strict=True), 1)
        ]
        return run_pieces(llm, tokenizer.encode, [opening, *(p for frame in frames for p in frame), closing])

    return Case(saved, adapter, stretched(56, IMAGENET), run)


def onevision_hf(folder, size=52):
    tokenizer = vocabularies.qwen("<image>", "<video>")
    config = hf.LlavaOnevisionConfig(
        vision_config={
            "model_type": "siglip_vision_model",
            **{**TOWER, "image_size": size, "patch_size": 7, "vision_use_head": False},
        },
        text_config={"model_type": "qwen2", **LLM, "tie_word_embeddings": True},
        video_token_index=tokenizer.convert_tokens_to_ids("<video>"),
    )
    model = randomize(hf.LlavaOnevisionForConditionalGeneration(config))
    model.save_pretrained(folder / "model")
    real = {"size": {"height": size, "width": size}, "image_mean": HALVES[0], "image_std": HALVES[1]}
    video, image = hf.LlavaOnevisionVideoProcessor(**real), hf.LlavaOnevisionImageProcessor(**real)
    processor = hf.LlavaOnevisionProcessor(image, tokenizer, video, num_image_tokens=(size // 7) ** 2)
    frame = "<video>" * ((size // 7 + 1) // 2) ** 2
    processor.save_pretrained(folder / "model")
    adapter = make_adapter(folder / "adapter")
    tuned(model, r=4, lora_alpha=8, target_modules=[*PROJECTIONS, "fc2"]).save_pretrained(adapter)

    def run(pixels, hands, text):
        blank = np.zeros((len(pixels), 9, 9, 3), np.uint8)
        whole = tokenizer.decode(
            processor(text=chat(HELPFUL, f"<video>\n{text}"), videos=[blank])["input_ids"][0]
        )
        opening, *after = whole.split(frame)
        labels = [f"\nKeypoint-{n}: {HAND}\n" * (each is not None) for n, each in enumerate(hands, 1)]
        whole = opening + "".join(frame + a + b for a, b in zip(labels, after, strict=True))
        ids, logits = run_hf(
            model, tokenizer, whole, config.video_token_id, hands, pixel_values_videos=pixels[None]
        )
        ids[len(ids) - 1 - ids[::-1].index(-1)] = LLM["vocab_size"]  # The newline.
        return ids, logits

    return Case(folder / "model", adapter, lambda p: video(np.stack(p))["pixel_values_videos"][0], run)


def onevision_original(folder, pooling="bilinear", newline="grid"):
    """The base is as published. The LoRA's folder has its own config, and a projector trained whole."""
    tower = hf.SiglipVisionConfig(
        **TOWER | {"num_hidden_layers": 3}, image_size=52, patch_size=7, vision_use_head=False
    )
    tower.save_pretrained(folder / "siglip")
    model = randomize(
        native.add_llava(hf.Qwen2ForCausalLM(hf.Qwen2Config(**LLM)), hf.SiglipVisionModel(tower))
    )
    config = {
        **{"model_type": "llava", "architectures": ["LlavaQwenForCausalLM"], **LLM},
        **{"mm_vision_tower": str(folder / "siglip"), "mm_vision_select_layer": -2},
        **{"mm_projector_type": "mlp2x_gelu", "mm_patch_merge_type": "spatial_unpad"},
    }
    (tokenizer := vocabularies.qwen()).save_pretrained(saved := folder / "model")
    (saved / "config.json").write_text(json.dumps(config))
    save_file(model.state_dict(), saved / "model.safetensors")
    adapter, wrapped = (
        make_adapter(folder / "adapter"),
        tuned(model, r=8, lora_alpha=2, target_modules=PROJECTIONS),
    )
    wrapped.save_pretrained(adapter)
    whole = ("mm_projector", "image_newline", "vision_model.encoder.layers.0.self_attn.q_proj.base_layer")
    trained = {n: t.data.mul_(1.2) for n, t in wrapped.named_parameters() if any(w in n for w in whole)}
    torch.save(trained, adapter / "non_lora_trainables.bin")
    own = {"model_type": "llava_qwen", "mm_spatial_pool_mode": pooling, "mm_newline_position": newline}
    (adapter / "config.json").write_text(json.dumps(config | own))

    def run(pixels, hands, text):
        opening, closing = chat(HELPFUL, "@\n" + text).split("@")
        seen, last = native.llava_see(model.model, pixels, pooling, newline)
        frames = [[(-1, tokens), *hand_pieces(n, hands[n - 1])] for n, tokens in enumerate(seen, 1)]
        ending = [(LLM["vocab_size"], last)] * len(last)
        return run_pieces(
            model, tokenizer.encode, [opening, *(p for f in frames for p in f), *ending, closing]
        )

    return Case(saved, adapter, stretched(52, HALVES), run)


def vlm4hoi(folder, layers=2, size=56):
    """Its tower is frozen upstream, so the adapter folder brings that LoRA."""
    (saved := folder / "model").mkdir(parents=True)
    llm = hf.LlamaForCausalLM(hf.LlamaConfig(**LLM | {"num_key_value_heads": 4}, rms_norm_eps=1e-5))
    parts = {
        "visual_encoder": native.Eva(176, 64, layers, 4, 7),
        "llama_proj": torch.nn.Linear(4 * 176, WIDTH),
    }
    model = randomize(native.holder(**parts, llama_model=llm))
    llm.save_pretrained(saved / "Llama-2-7b-chat-hf")
    (tokenizer := vocabularies.llama()).save_pretrained(saved / "Llama-2-7b-chat-hf")
    torch.save(model.visual_encoder.state_dict() | {"norm.weight": torch.ones(176)}, saved / "eva_vit_g.pth")
    model.llama_model = tuned(
        llm, r=8, lora_alpha=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"
    )
    state = {
        n.replace(".default", ""): t
        for n, t in model.state_dict().items()
        if "lora_" in n or "llama_proj" in n
    }
    state["llama_model.base_model.model.model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(16)
    config = {"model": {"arch": "vlm4hoi", "image_size": size, "lora_r": 8, "lora_alpha": 2}}
    whole = {"model": state, "optimizer": {"state": {}}, "config": config, "scaler": None, "epoch": 55}
    torch.save(whole, saved / "checkpoint_55.pth")
    adapter, tower = make_adapter(folder / "adapter"), native.holder(visual_encoder=model.visual_encoder)
    tuned(tower, r=4, lora_alpha=8, target_modules=r".*blocks\.[01]\.(attn.qkv|mlp.fc1)").save_pretrained(
        adapter
    )

    def run(pixels, hands, text):
        patches = functional.layer_norm(model.visual_encoder(pixels), (176,))[:, 1:]
        seen = model.llama_proj(patches.reshape(len(pixels), -1, 4 * 176))
        frames = [
            ["<Img>", (-1, t), "</Img>", *hand_pieces(n, hands[n - 1], after="")]
            for n, t in enumerate(seen, 1)
        ]
        pieces = ["<s>[INST] ", *(piece for frame in frames for piece in frame), f" {text}  [/INST]"]
        return run_pieces(llm, lambda text: tokenizer.encode(text, add_special_tokens=False), pieces)

    return Case(saved, adapter, stretched(size, CLIP), run)


MAKERS = {
    "internvl-hf": internvl_hf,
    "internvl-native": internvl_original,
    "internvl-peft": lambda folder: internvl_original(folder, "peft"),
    "internvl3.5-hf": partial(internvl_hf, model_type="qwen3", head_dim=64),
    "internvl3.5-native": partial(internvl_original, qwen3=True),
    "onevision-hf": onevision_hf,
    "onevision-original": onevision_original,
    "vlm4hoi": vlm4hoi,
}


def make(name, folder, **settings):
    torch.manual_seed(0)
    return MAKERS[name](folder, **settings)
