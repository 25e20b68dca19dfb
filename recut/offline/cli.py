"""The `recut` command. Each command imports what it needs: torch takes seconds, and SciPy most of one."""

from __future__ import annotations

import contextlib
import io
import json
import os
import re
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer
from typer import Argument, Option

from recut.dumps.dump import Dump
from recut.dumps.load import DumpError, DumpListing, load, survey, worst
from recut.dumps.write import save, write_file
from recut.errors import OptionError
from recut.ir.hardware import PROFILES, encode_hardware
from recut.offline.diff import differences
from recut.offline.fit.job import (
    AttentionKernel,
    Job,
    Optimizer,
    Precision,
    Quantization,
    Sharding,
    parse_card,
    parse_choice,
    parse_count,
    parse_share,
)
from recut.offline.fit.printing import print_fit
from recut.offline.summary import summarise
from recut.offline.tensors import find
from recut.offline.views import text
from recut.options import REWRITES, Policy, ReplayTransport, parse_options
from recut.partitioner.check import PlanError

app = typer.Typer(
    help="See, question and replan a training step's recompute, with no GPU. Every figure is predicted.",
    epilog="Exit status: 0 on success, 1 if a job or a plan does not fit or two dumps differ, 2 for bad input, "
    "3 for an internal error.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_NO, _BAD_INPUT, _INTERNAL_ERROR = 1, 2, 3
_MAX_RANKS = 1 << 17


def _one_of(names: Any) -> str:
    return ", ".join(getattr(name, "value", name) for name in names)


Dumps = Annotated[Path, Argument(metavar="DUMP", help="A dump file, or a folder, for which its worst dump stands.")]
Rank = Annotated[int | None, Option(metavar="N", help="Take this rank's dump from a folder.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Policies = Annotated[list[str] | None, Option(metavar="NAME", help=f"One of {_one_of(Policy)}. Repeat to combine.")]
Blocks = Annotated[list[str] | None, Option(metavar="KEY", help="An index, name or glob for selected_blocks. Repeat.")]
Budget = Annotated[str | None, Option(metavar="SIZE", help="A bound on the peak, such as 24GiB, or min.")]
Profile = Annotated[str | None, Option(metavar="NAME", help=f"One of {_one_of(PROFILES)}, or a profile file.")]
Model = Annotated[str, Argument(metavar="MODEL", help="A transformers folder, config or hub name; or module:function.")]
Memory = Annotated[str | None, Option("--memory", "--device-memory", metavar="SIZE", help="One GPU's size.")]
Rewrites = Annotated[
    list[str] | None, Option(metavar="NAME", help=f"auto, none, or any of {_one_of(REWRITES)}. Repeat to combine.")
]
Outputs = Annotated[
    list[str] | None, Option(metavar="KEY", help="An output that a training step reads, such as loss. Repeat.")
]
Accumulate = Annotated[bool, Option("--accumulate", help="Add each weight's gradient to .grad as soon as it exists.")]
Others = Annotated[
    list[str] | None,
    Option("--option", metavar="NAME=VALUE", help="Any other option of the backend; the value is JSON or a word."),
]


@contextlib.contextmanager
def _with_error_status() -> Iterator[None]:
    """Bad input becomes one line. Python's own status for any other error is 1, which a script takes for an answer."""
    try:
        yield
    except (DumpError, OptionError, PlanError) as error:  # only a damaged dump gives a plan that is not valid
        text.note(f"recut: {error}")
        raise typer.Exit(_BAD_INPUT) from None
    except (typer.Exit, BrokenPipeError):
        raise
    except Exception:
        traceback.print_exc()
        text.note("recut: an internal error stopped the command. It says nothing about whether the job fits.")
        raise typer.Exit(_INTERNAL_ERROR) from None


@app.callback()
def _before_any_command() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a module's name may have letters that the output's encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")


@app.command()
@_with_error_status()
def fit(
    model: Model,
    gpu: Annotated[str | None, Option(metavar="NAME", help="Such as h100, a100-40gb or 4090.")] = None,
    seq: Annotated[str | None, Option(metavar="N", help="Tokens in a sequence, such as 8k. [default: 2k]")] = None,
    batch: Annotated[str | None, Option(metavar="N", help="Sequences in one GPU's microbatch. [default: 1]")] = None,
    precision: Annotated[str, Option("--precision", "--dtype", metavar="NAME", help=_one_of(Precision))] = "bf16",
    optimizer: Annotated[str, Option(metavar="NAME", help=_one_of(Optimizer))] = "adamw",
    lora: Annotated[str | None, Option(metavar="RANK", help="Train only LoRA adapters of this rank.")] = None,
    lora_targets: Annotated[str, Option(metavar="NAMES", help="Such as q_proj,v_proj or all-linear.")] = "",
    quantize: Annotated[
        str | None, Option(metavar="NAME", help=f"{_one_of(Quantization)} [default: as the config says]")
    ] = None,
    gpus: Annotated[str | None, Option(metavar="N", help="How many GPUs train together. [default: --ep]")] = None,
    ep: Annotated[str, Option(metavar="N", help="Among how many of them each layer's experts are divided.")] = "1",
    sharding: Annotated[str, Option(metavar="NAME", help=f"How they do: {_one_of(Sharding)}")] = "fsdp",
    grad_accum: Annotated[str, Option(metavar="N", help="Microbatches in one step of the optimizer.")] = "1",
    attention: Annotated[str, Option(metavar="NAME", help=_one_of(AttentionKernel))] = "auto",
    compile: Annotated[bool, Option(help="The model is compiled whole, with recut's backend.")] = False,
    offload: Annotated[str | None, Option(metavar="SIZE", help="Host memory for one GPU's activations.")] = None,
    reference: Annotated[str | None, Option(metavar="MODEL", help="A frozen reference or teacher, or self.")] = None,
    images: Annotated[str, Option(metavar="N", help="Images in each sequence.")] = "0",
    memory: Memory = None,
    budget: Annotated[str, Option(metavar="SHARE", help="The process's share of one GPU, such as 85%.")] = "auto",
    hardware: Profile = None,
    rewrites: Rewrites = None,
    outputs: Outputs = None,
    others: Others = None,
    as_json: Json = False,
) -> None:
    """Say whether a training job fits on a GPU, and if not, what would. It needs no GPU and no weights."""
    job = Job(
        card=parse_card(gpu, memory),
        batch=None if batch is None else parse_count("--batch", batch),
        seq=None if seq is None else parse_count("--seq", seq),
        precision=parse_choice(Precision, "precision", precision),
        optimizer=parse_choice(Optimizer, "optimizer", optimizer),
        lora=None if lora is None else parse_count("--lora", lora),
        lora_targets=tuple(_words([lora_targets])),
        quantize=None if quantize is None else parse_choice(Quantization, "quantization", quantize),
        ep=parse_count("--ep", ep, _MAX_RANKS),
        gpus=parse_count("--gpus", ep if gpus is None else gpus, _MAX_RANKS),
        sharding=parse_choice(Sharding, "sharding", sharding),
        grad_accum=parse_count("--grad-accum", grad_accum),
        attention=parse_choice(AttentionKernel, "attention", attention),
        compile=compile,
        reference=reference,
        images=parse_count("--images", images, least=0),
        share=parse_share(budget),
        options=_options(others, None, None, hardware=hardware, offload=offload, **_rewriting(rewrites, outputs)),
    )
    with text.progress() as progress:
        progress("importing PyTorch and the model")
        from recut.offline.fit.command import fit_job

        job, answer = fit_job(model, job, progress)
    if as_json:
        _print_json(answer)
    else:
        print_fit(job, answer)
    raise typer.Exit(0 if answer.fits else _NO)


@app.command()
@_with_error_status()
def trace(
    target: Annotated[
        str, Argument(metavar="MODULE:FUNCTION", help="Or FILE.py:FUNCTION. It returns (model, inputs).")
    ],
    output: Annotated[Path, Option("--output", "-o", metavar="FOLDER", help="Where the dump goes.")] = Path("dumps"),
    device: Annotated[str, Option(metavar="NAME", help="cuda or cpu. It need not be present.")] = "cuda",
    world_size: Annotated[int, Option(min=1, max=_MAX_RANKS, metavar="N", help="Ranks to simulate.")] = 1,
    rank: Annotated[int, Option(min=0, metavar="N", help="The rank to trace.")] = 0,
    static: Annotated[bool, Option("--static", help="Fix batch and sequence length, which traces faster.")] = False,
    policy: Policies = None,
    blocks: Blocks = None,
    budget: Budget = None,
    hardware: Profile = None,
    rewrites: Rewrites = None,
    outputs: Outputs = None,
    accumulate: Accumulate = False,
    others: Others = None,
) -> None:
    """Make a dump from a model built on fake tensors, which take no memory.

    The function is called with no arguments, on the chosen device, inside a simulated default process group. Its inputs
    are a tensor, a tuple of arguments or a dict of keywords, with the batch first and the sequence second.
    """
    with text.progress() as progress:
        rewriting = _rewriting(rewrites, outputs, accumulate)
        options = parse_options(_options(others, policy, blocks, budget=budget, hardware=hardware, **rewriting))
        progress("importing PyTorch and the model")
        from recut.offline import trace as tracing

        machine = tracing.Machine(device, world_size, rank)
        dump = tracing.trace(tracing.find_function(target), options, machine, not static, progress)
        written = save(dump, output)
    text.print_answer(summarise(dump), None, None, str(written))
    raise typer.Exit(_NO if dump.error else 0)


@app.command()
@_with_error_status()
def inspect(
    path: Dumps,
    name: Annotated[str | None, Argument(metavar="[NAME]", help="A tensor, a module path or a glob.")] = None,
    rank: Rank = None,
    as_json: Json = False,
) -> None:
    """Show the peak, what holds it, and what is saved and replayed.

    With a NAME, show each of its tensors with the reason for its fate and its source line.
    """
    entries, entry, dump = _open(path, rank)
    summary, rows = summarise(dump), None if name is None else find(dump, name)
    if as_json:
        _print_json(summary, file=str(entry.path), tensors=rows)
    elif rows is not None:
        text.print_tensors(rows)
    else:
        text.print_headline(summary)
        text.print_details(summary)
        if len(entries) > 1:
            text.print_folder(entries)


@app.command()
@_with_error_status()
def plan(
    path: Dumps,
    keywords: Annotated[
        list[str] | None, Argument(metavar="[NAME=VALUE, ...]", help="Options, as the report copies them.")
    ] = None,
    policy: Policies = None,
    blocks: Blocks = None,
    budget: Budget = None,
    hardware: Profile = None,
    in_flight: Annotated[int | None, Option(metavar="N", help="Microbatches held at once.")] = None,
    imbalance: Annotated[float | None, Option(metavar="RATIO", help="Rows received over rows sent.")] = None,
    replay_transport: Annotated[str | None, Option(metavar="WHEN", help=f"One of {_one_of(ReplayTransport)}.")] = None,
    rewrites: Rewrites = None,
    others: Others = None,
    batch: Annotated[int | None, Option(min=1, metavar="N", help="Sequences in a microbatch.")] = None,
    seq: Annotated[int | None, Option(min=1, metavar="N", help="Tokens in a sequence.")] = None,
    compare: Annotated[bool, Option("--compare", help="Add a table of every policy.")] = False,
    largest_batch: Annotated[bool, Option("--largest-batch", help="Find the largest microbatch that fits.")] = False,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FOLDER", help="Write the answer as a dump.")
    ] = None,
    rank: Rank = None,
    as_json: Json = False,
) -> None:
    """Plan a dump again, with other options or sizes.

    --policy or --budget replaces both the dump's policy and its budget. Whatever else is not named stays as it ran.
    """
    from recut.offline import replan

    with text.progress() as progress:
        if largest_batch and batch:
            raise OptionError("--largest-batch chooses the batch. Drop --batch.")
        costs = {"hardware": hardware, "in_flight": in_flight, "imbalance": imbalance, **_rewriting(rewrites)}
        others = [*(others or ()), " ".join(keywords)] if keywords else others
        changes = _options(others, policy, blocks, budget=budget, replay_transport=replay_transport, **costs)
        dump, largest = _open(path, rank)[2], None
        if largest_batch:
            largest, dump = replan.largest_batch(dump, changes, seq, progress)
        else:
            progress("planning")
            dump = replan.replan(dump, changes, batch, seq)
        rows = replan.compare(dump, progress) if compare else None
        written = str(save(dump, output)) if output else None
    if as_json:
        _print_json(summarise(dump), file=written, largest_batch=largest, comparison=rows)
    else:
        text.print_answer(summarise(dump), largest, rows, written)
    raise typer.Exit(_NO if dump.error else 0)


@app.command()
@_with_error_status()
def diff(
    first: Annotated[Path, Argument(metavar="DUMP", help="A dump file or folder.")],
    second: Annotated[Path | None, Argument(metavar="[DUMP]", help="Another. Leave it out to compare ranks.")] = None,
    ranks: Annotated[tuple[int, int] | None, Option(metavar="A B", help="The two ranks; in one folder, 0 1.")] = None,
) -> None:
    """Show what differs between two dumps, or two ranks of one folder."""
    sides = ranks or ((None, None) if second else (0, 1))
    left, right = worst(survey(first), sides[0]), worst(survey(second or first), sides[1])
    found = differences(load(left.path), load(right.path))
    text.print_differences(left, right, found)
    raise typer.Exit(_NO if found else 0)


@app.command()
@_with_error_status()
def report(
    path: Dumps,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="Ends in .html or .dot.")] = Path(
        "plan.html"
    ),
    rank: Rank = None,
    rewrites: Rewrites = None,
) -> None:
    """Write one self-contained page about a plan, or its forward graph for Graphviz.

    The page says what holds the peak and what to change, with budgets to paste, charts, block graphs and every tensor.
    """
    from recut.offline.views import dot, page

    with text.progress() as progress:
        if (kind := output.suffix.lower()) not in (".html", ".htm", ".dot", ".gv"):
            raise OptionError(f"{output} names no format. End it in .html for a page, or .dot for Graphviz.")
        _, entry, dump = _open(path, rank)
        if rewrites:
            from recut.offline.replan import replan

            progress("planning")
            dump = replan(dump, {"rewrites": _words(rewrites)})
        content = dot.render(dump) if kind in (".dot", ".gv") else page.render(dump, entry.path.name, progress)
        write_file(output, content.encode())
    text.say(f"Wrote {output}")


@app.command()
@_with_error_status()
def calibrate(
    device: Annotated[str | None, Option(metavar="NAME", help="cpu or cuda; by default a GPU if there is one.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", metavar="FILE", help="Write here; else print.")] = None,
) -> None:
    """Measure this machine's cost profile, for hardware= and --hardware.

    To measure the link as well, run it on every rank: torchrun --nproc-per-node 8 --no-python recut calibrate -o FILE
    """
    from recut.offline.calibrate import calibrate as measure
    from recut.offline.devices import joined

    first = os.environ.get("RANK", "0") == "0"
    with joined(device) as (name, ranks), text.progress() as progress:
        profile = measure(name, lambda what: progress(f"timing {what}") if first else None)
    if first and ranks < 2:
        text.note("One rank has no link to time, so the link's figures are those of the shipped profile.")
    if first and output:
        write_file(output, encode_hardware(profile))
        text.say(f"Wrote {output}")
    elif first:
        print(encode_hardware(profile).decode(), end="")


def _open(path: Path, rank: int | None) -> tuple[list[DumpListing], DumpListing, Dump]:
    entries = survey(path)
    entry = worst(entries, rank)
    if len(entries) > 1:
        text.note(f"Of {len(entries)} dumps, reading {entry.path} (rank {entry.rank}).")
    return entries, entry, load(entry.path)


def _options(
    others: list[str] | None, policy: list[str] | None, blocks: list[str] | None, **flags: Any
) -> dict[str, Any]:
    """The options that were given, spelled as for the backend."""
    options, others = {}, list(others or ())
    if "=" in (flags.get("budget") or ""):  # it was pasted from the report
        others.append(flags.pop("budget"))
    for other in others:
        for keyword in re.split(r",\s*(?=\w+=)", other.removesuffix(",")):
            name, equals, value = keyword.partition("=")
            if not equals:
                raise OptionError(f"the option {keyword} has no value. Write it as NAME=VALUE.")
            options[name.replace("-", "_")] = _literal(value)
    if policy:
        options["policy"] = _words(policy)
    if blocks:
        keys = ",".join(blocks).split(",")
        options["blocks"] = [int(key) if re.fullmatch(r" ?-?\d{1,18}", key) else key for key in keys]
        options.setdefault("policy", Policy.SELECTED_BLOCKS.value)
    return options | {name: value for name, value in flags.items() if value is not None}


def _rewriting(
    rewrites: list[str] | None, outputs: list[str] | None = None, accumulate: bool = False
) -> dict[str, Any]:
    """The flags for rewrites, as options. One that was not given is None."""
    keys = [_literal(key) for key in _words(outputs or [])]
    return {"rewrites": _words(rewrites or []) or None, "outputs": keys or None, "accumulate": accumulate or None}


def _words(given: list[str]) -> list[str]:
    """The words of a flag that may be repeated, or may list them with commas."""
    return [word for words in given for word in words.replace(",", " ").split()]


def _literal(word: str) -> Any:
    """JSON; or else a word or a list of words, from which a shell may have taken the quotes."""
    try:
        return msgspec.json.decode(word)
    except (ValueError, RecursionError):
        listed = re.fullmatch(r"\[([^][]+)\]", word)
        return [_literal(item.strip()) for item in listed[1].split(",")] if listed else word


def _print_json(summary: object, **more: object) -> None:
    document = msgspec.to_builtins(summary) | {key: value for key, value in more.items() if value is not None}
    print(json.dumps(msgspec.to_builtins(document), indent=2))
