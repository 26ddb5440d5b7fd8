"""`manifest.json`: all that the runtime knows about a bundle."""

import hashlib
import json
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, NonNegativeInt, PositiveInt, StringConstraints, ValidationError

from deixis.devices.memory import Batching, batching
from deixis.errors import InputError, explain
from deixis.runtime.bundle.rotation import Rotation
from deixis.runtime.hands.hand import Convention
from deixis.runtime.inputs.layout import PromptLayout
from deixis.runtime.inputs.pixels import PixelRule
from deixis.runtime.inputs.sampling import SamplingRule
from deixis.runtime.types import Settings

MANIFEST = "manifest.json"
FORMAT = "deixis-bundle"
FORMAT_VERSION = 4
CPU_CHUNK = 256
"""The most tokens in one step of prefill on a CPU."""

Backend = Literal["onnx", "trt", "gguf"]
Precision = Literal["fp32", "fp16", "int8", "int4", "fp8", "w8a8", "nvfp4"]
Stage = Literal["frames", "pixels", "prompt", "hand tokens"]
"""The steps that make a model's input."""
FileName = Annotated[str, StringConstraints(pattern=r"^[a-z0-9][a-z0-9_.-]*$")]
"""A bundle is flat, so no name can leave it."""
_CHATML = "{answer}<|im_end|>\n<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
_FOLLOW_UPS_BEFORE_FORMAT_4 = {
    "smolvlm": " {answer}<end_of_utterance>\nUser: {question}<end_of_utterance>\nAssistant:",
    "internvl": _CHATML,
    "onevision": _CHATML,
    "vlm4hoi": "{answer}</s><s>[INST] {question} [/INST]",
}


class FileRecord(Settings):
    bytes: int
    sha256: str


class Origin(Settings):
    """A hub name or a folder's own name, and the hash of each file read from it."""

    name: str
    revision: str | None = None
    sha256: dict[str, str]


class Shape(Settings):
    """The sizes that a runner allocates by."""

    width: PositiveInt
    vocabulary: PositiveInt
    layers: PositiveInt
    kv_heads: PositiveInt
    head_size: PositiveInt
    tokens_per_frame: PositiveInt
    """Or for each pair, if the encoder takes frames in pairs."""
    context: PositiveInt
    chunk: PositiveInt
    """The most tokens in one step of prefill."""
    cache_dtype: Literal["float32", "float16"]
    batch: PositiveInt = 1
    """The most frames in one run of the vision encoder."""
    activation_bytes: tuple[PositiveInt, PositiveInt] | None = None
    """What each token of a chunk and each frame of a batch take on a GPU, if it may choose how many."""
    deepstack: NonNegativeInt = 0
    """How many of the first layers have more of a visual token added after them."""
    position_grid: tuple[PositiveInt, PositiveInt] | None = None
    """The rows and columns of a frame's tokens, if each token has a position in time, row and column."""

    def row_width(self, layer: int = 0) -> int:
        """The numbers that go into a layer for each token: the stream, and all that is still to be added."""
        return self.width * (1 + max(self.deepstack - layer, 0))

    def batching(self, gpu_gb: float) -> Batching:
        """The chunk and the batch on a GPU with that much memory."""
        if self.activation_bytes is None:
            return Batching(self.chunk, self.batch)
        return batching(gpu_gb, *self.activation_bytes, self.context, self.tokens_per_frame)


class HandRule(Settings):
    adapter: bool
    estimator: str | None
    convention: Convention
    tau: float = Field(ge=0, le=1)

    @property
    def accepted(self) -> Convention:
        """The convention that given joints must be in. With no adapter, only their confidence is used."""
        return self.convention if self.adapter else "custom"


class Limits(Settings):
    """How far from the golden data a bundle may be before it counts as broken."""

    vision_error: float
    token_error: float
    adapter_error: float
    logits_error: float
    kl: float


class EngineOrigin(Settings):
    """What an engine was built with, for and from. `graph` is a hash of the graph and its profiles."""

    library: str
    version: str
    gpu: str
    graph: str


class TablePlace(Settings):
    """Where a GGUF file holds the embedding table, and as which of ggml's types."""

    type: str
    offset: int = Field(ge=0)


class Calibrated(Settings):
    """A hash of each calibration video, the positions of each kind, and the longest prompt's tokens."""

    videos: tuple[str, ...]
    positions: dict[str, int]
    longest: int


class Manifest(Settings):
    backend: Backend
    device: str | None
    precision: str
    """A `Precision`, one of llama.cpp's other type names, `auto` or `custom`."""
    family: str
    origins: dict[str, Origin]
    recipe: dict[str, str]
    shape: Shape
    prompt: PromptLayout
    pixels: PixelRule
    sampling: SamplingRule
    hands: HandRule
    limits: Limits
    engines: dict[FileName, EngineOrigin]
    files: dict[FileName, FileRecord]
    table: TablePlace | None = None
    choices: tuple[str, ...] = ()
    """What was taken where the checkpoint's configs disagree."""
    calibration: Calibrated | None = None
    decoder_parts: tuple[PositiveInt, ...] = ()
    """For TensorRT: the number of layers in each of the decoder's graphs, which the head's graph follows.

    With none, one graph holds the layers and the head.
    """
    wide_attention: tuple[str, ...] = ()
    """The blocks whose attention is in fp32 on a GPU, because fp16 would change its result."""
    matched: tuple[Stage, ...] = ()
    """The steps that `deixis match` found equal to those of the model's own code."""
    rotation: Rotation | None = None
    """If set, visual and hand tokens are the full-precision model's with this applied."""
    bits_per_weight: dict[str, float] = Field(default_factory=dict)
    """Of the vision encoder's and the decoder's linear layers. It is recorded from format 4 on."""

    @property
    def settings_origin(self) -> str:
        """A sentence on whether the settings of the model's input were matched or assumed."""
        if not self.matched:
            return "The input's settings are assumed. `deixis match` checks them against your training code."
        stages = (stage for stage in get_args(Stage) if stage != "hand tokens" or self.hands.adapter)
        assumed = ", ".join(stage for stage in stages if stage not in self.matched)
        matched = ", ".join(self.matched)
        text = f"The input's settings were matched to a sample from the model's own code: {matched}."
        return text + f" These are assumed: {assumed}." * bool(assumed)

    @property
    def layout(self) -> PromptLayout:
        """The prompt's, with the turns of a conversation for a bundle whose format had none."""
        if self.prompt.follow_up:
            return self.prompt
        return self.prompt.model_copy(update={"follow_up": _FOLLOW_UPS_BEFORE_FORMAT_4[self.family]})

    @property
    def layers(self) -> dict[str, str]:
        """Each linear layer's precision, or its type in a GGUF file."""
        return {name: scheme.partition(",")[0] for name, scheme in self.recipe.items()}

    @property
    def has_nvfp4(self) -> bool:
        return "nvfp4" in self.layers.values()


def write_manifest(folder: Path, manifest: Manifest) -> None:
    body = {"format": FORMAT, "format_version": FORMAT_VERSION, **manifest.model_dump(mode="json")}
    text = json.dumps({**body, "digest": _digest(body)}, indent=2, ensure_ascii=False)
    (folder / MANIFEST).write_text(text + "\n", encoding="utf-8")


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not folder.exists():
        raise InputError(f"There is no bundle at {folder}. Make one with `deixis export`.")
    if not path.is_file():
        raise InputError(f"{folder} is not a bundle: it has no {MANIFEST}. Make one with `deixis export`.")
    mend = "Copy the bundle again, or export it again."
    try:
        body = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}). {mend}") from error
    if not isinstance(body, dict) or body.get("format") != FORMAT:
        raise InputError(f"{folder} is not a deixis bundle. Make one with `deixis export`.")
    version = body.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"{folder} has bundle format {version}, and this deixis reads up to {FORMAT_VERSION}. "
            "Upgrade deixis."
        )
    if body.pop("digest", None) != _digest(body):
        raise InputError(f"{path} has changed since the export. {mend} Settings go in hint.json.")
    try:
        return Manifest.model_validate({key: body[key] for key in body.keys() - {"format", "format_version"}})
    except ValidationError as error:
        raise InputError(f"This deixis can't read {path} ({explain(error)}). Upgrade deixis.") from error


def _digest(body: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()
