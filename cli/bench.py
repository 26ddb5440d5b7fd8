"""`deixis bench`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from deixis.cli import options as shared
from deixis.cli.console import progress, say, say_json, say_table


def bench(
    bundle: shared.Bundle,
    video: Annotated[Path | None, Option(help="Default: a drawn clip with no hand.")] = None,
    frames: shared.Window = None,
    seconds: Annotated[
        float, Option(help="How long the stream runs: once quietly, once with questions.")
    ] = 30,
    one_cache: shared.OneCache = False,
    provider: shared.Provider = "auto",
    threads: shared.Threads = None,
    as_json: shared.Json = False,
) -> None:
    """Time a cold clip, a question on a live window, and the stream itself."""
    from deixis.runtime import bench as library

    with progress() as report:
        b = library.bench(
            bundle,
            video,
            frames=frames,
            seconds=seconds,
            one_cache=one_cache,
            provider=provider,
            threads=threads,
            progress=report,
        )
    if as_json:
        return say_json(asdict(b))
    cold, each = (", ".join(f"{k} {v:.3g}" for k, v in s.items()) for s in (b.cold_stages, b.frame_stages))
    live = f"95%: {b.live_question_p95_seconds:.3g}; {b.live_questions} questions over {b.live_slides} slides"
    tracked = "" if b.tracked_per_second is None else f"; hands are tracked at {b.tracked_per_second:.3g}"
    say(f"{b.frames} frames, measured on {b.provider}:")
    say_table(
        [
            ("loading", f"{b.load_seconds:.3g} s", ""),
            ("cold clip", f"{b.cold_seconds:.3g} s", cold),
            ("first token, full window", f"{b.question_seconds:.3g} s", f"95%: {b.question_p95_seconds:.3g}"),
            ("first token, frames arriving", f"{b.live_question_seconds:.3g} s", live),
            ("sustained", f"{b.frames_per_second:.3g} frames/s", f"seconds a frame: {each}{tracked}"),
            ("peak memory on the host", f"{b.peak_memory_gb:.2f} GB", ""),
        ]
    )
