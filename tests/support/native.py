"""The original layouts as modules, written from their authors' sources and sharing nothing with deixis.

Their attribute names make the names in the files, and PEFT wraps them as those trainers do.
"""

import math

import torch
from torch import nn
from torch.nn import functional


def holder(**parts):
    module = nn.Module()
    for name, part in parts.items():
        setattr(module, name, nn.Parameter(part) if isinstance(part, torch.Tensor) else part)
    return module


class Block(nn.Module):
    """InternViT's has layer scales. EVA's has none, and keeps its biases apart."""

    def __init__(self, width, inner, heads, eva):
        super().__init__()
        self.heads, self.eva = heads, eva
        biases = {name: torch.zeros(width) for name in ("q_bias", "v_bias") if eva}
        self.attn = holder(qkv=nn.Linear(width, 3 * width, not eva), proj=nn.Linear(width, width), **biases)
        self.mlp = holder(fc1=nn.Linear(width, inner), fc2=nn.Linear(inner, width))
        self.norm1, self.norm2 = nn.LayerNorm(width, 1e-6), nn.LayerNorm(width, 1e-6)
        self.ls1, self.ls2 = (1, 1) if eva else (nn.Parameter(torch.ones(width)) for _ in range(2))

    def forward(self, x):
        fused = self.attn.qkv(self.norm1(x))
        if self.eva:
            fused = fused + torch.cat([self.attn.q_bias, 0 * self.attn.v_bias, self.attn.v_bias])
        q, k, v = fused.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        x = x + self.attn.proj(mixed) * self.ls1
        return x + self.mlp.fc2(functional.gelu(self.mlp.fc1(self.norm2(x)))) * self.ls2


def run_tower(patches, cls, positions, blocks):
    x = torch.cat([cls.expand(len(patches), -1, -1), patches.flatten(2).mT], 1) + positions
    for block in blocks:
        x = block(x)
    return x


class InternVlChat(nn.Module):
    def __init__(self, llm, width, inner, heads, layers, size, patch):
        super().__init__()
        embeddings = holder(
            class_embedding=torch.zeros(1, 1, width),
            patch_embedding=nn.Conv2d(3, width, patch, patch),
            position_embedding=torch.zeros(1, (size // patch) ** 2 + 1, width),
        )
        blocks = nn.ModuleList(Block(width, inner, heads, eva=False) for _ in range(layers))
        self.vision_model = holder(embeddings=embeddings, encoder=holder(layers=blocks))
        self.language_model, out = llm, llm.config.hidden_size
        self.mlp1 = nn.Sequential(
            nn.LayerNorm(4 * width), nn.Linear(4 * width, out), nn.GELU(), nn.Linear(out, out)
        )

    def see(self, pixels):
        start, blocks = self.vision_model.embeddings, self.vision_model.encoder.layers
        x = run_tower(start.patch_embedding(pixels), start.class_embedding, start.position_embedding, blocks)
        side = math.isqrt(x.shape[1])
        grid = x[:, 1:].unflatten(1, (side, side))
        corners = [grid[:, row::2, column::2] for row in (0, 1) for column in (0, 1)]
        return self.mlp1(torch.cat(corners, -1).flatten(1, 2))


def add_llava(llm, siglip):
    """LLaVA hangs its parts on the language model's body."""
    width, body = llm.config.hidden_size, llm.model
    del siglip.encoder.layers[-1:]
    body.vision_tower = holder(vision_tower=holder(vision_model=siglip))
    body.mm_projector = nn.Sequential(
        nn.Linear(siglip.config.hidden_size, width), nn.GELU(), nn.Linear(width, width)
    )
    body.image_newline = nn.Parameter(torch.zeros(width))
    return llm


def llava_see(body, pixels, pooling, newline):
    """Each frame's tokens, and those that follow the video."""
    tower = body.vision_tower.vision_tower.vision_model
    x = tower.embeddings(pixels)
    for layer in tower.encoder.layers:
        x = layer(x, None)
    side = math.isqrt(x.shape[1])
    grid = body.mm_projector(x).unflatten(1, (side, side)).permute(0, 3, 1, 2)
    if pooling == "bilinear":
        grid = functional.interpolate(grid, [math.ceil(side / 2)] * 2, mode="bilinear")
    else:
        grid = {"average": functional.avg_pool2d, "max": functional.max_pool2d}[pooling](grid, 2)
    mark = [body.image_newline]
    frames = [
        [token for row in frame for token in [*row, *mark * (newline == "grid")]]
        + mark * (newline == "frame")
        for frame in grid.permute(0, 2, 3, 1)
    ]
    return [torch.stack(frame) for frame in frames], mark * (newline == "one_token")


class Eva(nn.Module):
    def __init__(self, width, inner, layers, grid, patch):
        super().__init__()
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.pos_embed = nn.Parameter(torch.zeros(1, grid**2 + 1, width))
        self.patch_embed = holder(proj=nn.Conv2d(3, width, patch, patch))
        self.blocks = nn.ModuleList(Block(width, inner, width // 88, eva=True) for _ in range(layers))

    def forward(self, pixels):
        patches, side = self.patch_embed.proj(pixels), math.isqrt(self.pos_embed.shape[1])
        table = self.pos_embed[:, 1:].reshape(1, side, side, -1).permute(0, 3, 1, 2)
        table = functional.interpolate(table, patches.shape[2:], mode="bicubic", align_corners=False)
        positions = torch.cat([self.pos_embed[:, :1], table.permute(0, 2, 3, 1).flatten(1, 2)], 1)
        return run_tower(patches, self.cls_token, positions, self.blocks[:39])
