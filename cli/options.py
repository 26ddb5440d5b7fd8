"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

Bundle = Annotated[Path, Argument(help="A folder that `deixis export` wrote.")]
Video = Annotated[Path, Argument(help="A video, a photo or a folder of frames.")]
Model = Annotated[str, Argument(help="A checkpoint's folder, or its name on the hub.")]
Adapter = Annotated[
    str | None, Option(metavar="DIR", help="The keypoint adapter, its LoRA and hint.json; or demo.")
]
HandModels = Annotated[
    Path | None,
    Option(metavar="DIR", help="The estimator's files. For MediaPipe: $DEIXIS_HAND_MODELS, or a download."),
]
ESTIMATORS = "mediapipe|wilor|none"
Fps = Annotated[float | None, Option(help="The rate of a folder of frames. Default: 1.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Provider = Annotated[
    Literal["auto", "cpu", "cuda", "tensorrt"], Option(help="auto follows the bundle. It never falls back.")
]
Threads = Annotated[int | None, Option(help="CPU threads. Default: one for each core.")]
Frames = Annotated[int | None, Option(help="Frames to sample. Default: the model's own number.")]
Tau = Annotated[float | None, Option(help="The confidence that a hand needs. Default: the model's own.")]
Drop = Annotated[
    Literal["hand", "frame"], Option(help="What a frame under τ loses: its hand token, or its picture too.")
]
BackendName = Literal["onnx", "trt", "gguf"]
Backend = Annotated[
    BackendName | None,
    Option(help="The runtime to write for. Default: trt for a GPU, else onnx."),
]
PRECISION_HELP = "For gguf, also a type such as Q5_K_M. Default: the best that fits the device, or else int8."
Precision = Annotated[str | None, Option(metavar="fp32|fp16|int8|w8a8|fp8|int4|nvfp4", help=PRECISION_HELP)]
DEVICE_HELP = "A profile from `deixis devices`, or your own TOML file."
Questions = Annotated[Path, Argument(help="A question file: JSON, CSV, Parquet or xlsx; or HOI-QA's folder.")]
Official = Annotated[
    bool, Option("--official", help="Ask and score exactly as the paper's authors do, quirks included.")
]
Force = Annotated[bool, Option("--force", help="Replace an output file that this command didn't write.")]
MaxTokens = Annotated[int, Option(help="The longest open answer.")]
Window = Annotated[int | None, Option(help="The most frames in the window. Default: the model's own number.")]
Rate = Annotated[float, Option(help="The most frames a second that go to the model.")]
Pointing = Annotated[
    Literal["arrow", "zoom"] | None,
    Option(help="Show the gesture to a model with no adapter: as an arrow, or as a close-up of its target."),
]
Reuse = Annotated[
    float, Option(metavar="LEVELS", help="Don't encode a frame this close to the last one encoded. Try 16.")
]
PlanOneCache = Annotated[
    bool, Option("--one-cache", help="Plan without the second KV cache that a live session takes.")
]
OneCache = Annotated[
    bool, Option("--one-cache", help="Save a second KV cache. Some questions then wait for a rebuild.")
]
