"""What `deixis export --precision auto` prints."""

from typing import TYPE_CHECKING

from typer import Exit

from deixis.cli.console import say, say_json, say_next, say_table, tell

if TYPE_CHECKING:
    from deixis.parity.search import Search
    from deixis.parity.trials import Trial

_HEADS = ("decoder", "verdict", "MB", "bits", "mean KL", "agreement", "prefill/s", "decoded/s")


def show_search(found: "Search", as_json: bool) -> None:
    """Exits with 0 if a bundle was written, 1 if everything failed, and 3 if that is not settled."""
    chosen, bundle = found.chosen, found.bundle
    for note in chosen.notes if chosen else ():
        tell(f"Note: {note}")
    if as_json:
        say_json(
            vars(found)
            | {"bundle": bundle and str(bundle.folder), "plot": found.plot and str(found.plot)}
            | {"chosen": chosen and chosen.model_dump(), "trials": [t.model_dump() for t in found.trials]}
        )
    else:
        _show(found)
    if bundle is None:
        raise Exit(1 if found.finished and all(trial.verdict == "fail" for trial in found.trials) else 3)


def _show(found: "Search") -> None:
    chosen, bundle = found.chosen, found.bundle
    if chosen:
        say(
            f"Calibrated on {found.calibration_videos} videos, and judged on {found.held_out_videos} others. "
            f"Measured on {chosen.provider}:"
        )
        say_table([_HEADS, *map(_row, found.trials)])
        say(f"Plot: {found.plot}")
    for trial in found.trials:
        if trial.bytes is None:
            say(f"{trial.name}: {trial.reasons[0]}")
    if not found.finished:
        say("The time ran out. Run the same command again to go on from here.")
    if chosen and bundle:
        say(f"Wrote {bundle.folder}: {chosen.name}, the smallest that passed. {' '.join(chosen.reasons)}")
        say("The search keeps a tenth of the tolerance in hand. Confirm the bundle on other videos.")
        say_next("parity", bundle.folder, "QUESTIONS")
    else:
        nearest = f" The nearest is {chosen.name}: {' '.join(chosen.reasons)}" if chosen else ""
        say(f"Nothing {'passed' if found.finished else 'has passed yet'}, and nothing was written.{nearest}")


def _row(trial: "Trial") -> list[str]:
    figures = (
        (trial.bytes and trial.bytes / 1e6, ",.0f"),
        (trial.decoder_bits, ".2f"),
        (trial.kl_mean, ".2g"),
        (trial.agreement and trial.agreement / 100, ".1%"),
        (trial.prefill_rate, ",.0f"),
        (trial.decode_rate, ",.0f"),
    )
    return [trial.name, trial.verdict, *("" if value is None else format(value, f) for value, f in figures)]
