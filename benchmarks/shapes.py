"""The papers' models at their real size: as configs, and as checkpoints of random weights."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from safetensors.torch import save_file

from support import vocabularies
from support.tiny import make_adapter

_KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
_SIZES = {
    "InternVL3-1B": (896, 4864, 24, 14, 2),
    "InternVL3-2B": (1536, 8960, 28, 12, 2),
    "InternVL3-8B": (3584, 18944, 28, 28, 4),
    "InternVL3-14B": (5120, 13824, 48, 40, 8),
    "InternVL3.5-2B": (2048, 6144, 28, 16, 8),
    "InternVL3.5-8B": (4096, 12288, 36, 32, 8),
    "Qwen3-VL-2B": (2048, 6144, 28, 16, 8),
    "Qwen3-VL-8B": (4096, 12288, 36, 32, 8),
    "OneVision-0.5B": (896, 4864, 24, 14, 2),
    "OneVision-7B": (3584, 18944, 28, 28, 4),
    "VLM4HOI": (4096, 11008, 32, 32, 32),
}
MODELS = list(_SIZES)


def write_config(name: str, folder: Path, layers: int | None = None) -> Any:
    """All that `deixis plan` reads. `layers` cuts both towers of an InternVL or a Qwen3-VL short."""
    llm = dict(zip(_KEYS, _SIZES[name], strict=True))
    qwen = {"model_type": "qwen2", "max_position_embeddings": 32768, "rope_theta": 1e6, **llm}
    qwen3 = qwen | {"model_type": "qwen3", "head_dim": 128, "vocab_size": 151936}
    depth = {"num_hidden_layers": layers} if layers else {}
    if name.startswith("Qwen3-VL"):
        small = name.endswith("2B")
        tower = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096} if small else {}
        tower["deepstack_visual_indexes"] = [5, 11, 17] if small else [8, 16, 24]
        tower |= {"depth": layers, "deepstack_visual_indexes": [*range(layers - 1)][:3]} if layers else {}
        text = (
            qwen3
            | depth
            | {"model_type": "qwen3_vl_text", "max_position_embeddings": 262144, "rope_theta": 5e6}
        )
        tower["out_hidden_size"] = llm["hidden_size"]
        config = hf.Qwen3VLConfig(text_config=text, vision_config=tower, tie_word_embeddings=small)
    elif name.startswith("InternVL3"):
        text = qwen3 if name.startswith("InternVL3.5") else qwen | {"vocab_size": 151674}
        text, tower = text | depth, {"attention_bias": True, **depth}
        config = hf.InternVLConfig(text_config=text, vision_config=tower, tie_word_embeddings=False)
    elif name.startswith("OneVision"):
        config = hf.LlavaOnevisionConfig(text_config={**qwen, "vocab_size": 152128})
    else:
        config = hf.LlamaConfig(**llm, vocab_size=32000, max_position_embeddings=4096)
        shapes = {"patch_embed.proj.weight": (1408, 3, 14, 14), "blocks.0.mlp.fc1.weight": (6144, 1408)}
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(
            {key: torch.zeros(1).expand(shape) for key, shape in shapes.items()}, folder / "eva_vit_g.pth"
        )
        torch.save({"model": {}}, folder / "checkpoint_55.pth")
    config.save_pretrained(folder)
    return config


def write_random(name: str, folder: Path, layers: int | None = None) -> tuple[Path, Path]:
    """An InternVL or a Qwen3-VL in bf16, written a tensor at a time, and a LoRA of rank 64."""
    model, adapter = folder / "model", folder / "adapter"
    if (index := model / "model.safetensors.index.json").exists():
        return model, adapter
    config = write_config(name, model, layers)
    vocabularies.qwen("<img>", "</img>", "<|vision_start|>", "<|vision_end|>").save_pretrained(model)
    with torch.device("meta"):
        skeleton = hf.AutoModelForImageTextToText.from_config(config)
    shapes = {key: tensor.shape for key, tensor in skeleton.state_dict().items()}
    torch.manual_seed(0)
    files, lora, shard, number = {}, {}, {}, 0
    device = "cuda" if torch.cuda.is_available() else "cpu"  # A GPU draws them many times faster.
    for key, shape in shapes.items():
        tensor = torch.randn(shape, device=device) * (0.1 if len(shape) == 1 else shape[1:].numel() ** -0.5)
        tensor += len(shape) == 1 and key.endswith("weight")
        # A trained layer adds little to the stream that it reads. Else the rounding of each would dominate.
        tensor *= 0.2 if "o_proj" in key or "down_proj" in key else 60 if "embed_tokens" in key else 1
        shard[key], files[key] = tensor.bfloat16().cpu(), f"model-{number:03}.safetensors"
        if sum(each.nbytes for each in shard.values()) > 2**30 or len(files) == len(shapes):
            save_file(shard, model / files[key], {"format": "pt"})
            shard, number = {}, number + 1
        if key.endswith("_proj.weight"):
            for part, size in (("A", (64, shape[1])), ("B", (shape[0], 64))):
                lora[f"base_model.model.{key[: -len('weight')]}lora_{part}.weight"] = (
                    torch.randn(size) * 0.003
                ).bfloat16()
    make_adapter(adapter, width=config.text_config.hidden_size)
    save_file(lora, adapter / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 64, "lora_alpha": 128, "target_modules": ".*_proj"}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    index.write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return model, adapter
