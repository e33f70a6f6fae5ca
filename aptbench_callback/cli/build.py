"""`aptbench build`"""

from pathlib import Path
from typing import Annotated, Any

import typer

from aptbench_callback.base.errors import UsageError
from aptbench_callback.builder.build import Build, FileReport
from aptbench_callback.builder.llm import Endpoint, LlmGenerator
from aptbench_callback.builder.rows import BuildSettings, build_tasks
from aptbench_callback.builder.rule_options import RuleGenerator
from aptbench_callback.cli import output
from aptbench_callback.cli.flags import JsonFlag, named_tokenizer
from aptbench_callback.suites.codec import Codec
from aptbench_callback.trajectories.successful_runs import Outcomes
from aptbench_callback.trajectories.text import CountTokens, estimate_tokens

app = typer.Typer()
_FILES_SHOWN = 40


def _llm(help: str, **bounds: Any) -> Any:
    return typer.Option(help=help, rich_help_panel="Wrong options from an LLM", **bounds)


@app.command()
def build(
    files: Annotated[list[Path], typer.Argument(help="Trajectory files, or folders of them.")],
    output_dir: Annotated[Path, typer.Option(help="The folder to write the items to.")],
    outcomes: Annotated[
        list[Path] | None,
        typer.Option(help="A SWE-bench report, or the ids of the successful runs. Repeatable."),
    ] = None,
    assume_successful: Annotated[
        bool, typer.Option("--assume-successful", help="Use runs whose outcome is unknown.")
    ] = False,
    max_tokens: Annotated[
        int, typer.Option(min=256, help="The most tokens of an item, without its shots.")
    ] = 2048,
    model: Annotated[
        str | None, typer.Option(help="A folder or hub model to count tokens. Default: estimate.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1, help="At most this many items a task.")] = 2000,
    seed: Annotated[int, typer.Option(help="The same input and seed give the same items.")] = 0,
    llm_url: Annotated[
        str | None, _llm("An OpenAI-compatible base URL. Its key: APTBENCH_LLM_KEY.")
    ] = None,
    llm_model: Annotated[str | None, _llm("The model's name at that URL.")] = None,
    llm_options: Annotated[str | None, _llm("More request fields, as a JSON object.")] = None,
    llm_timeout_s: Annotated[float, _llm("Seconds to wait for a reply.", min=0.01)] = 120,
    llm_concurrency: Annotated[int, _llm("Requests under way at once.", min=1, max=64)] = 4,
    as_json: JsonFlag = False,
) -> None:
    """Turn successful agent trajectories into items."""
    endpoint, replies = None, output_dir / ".llm-replies"
    if llm_url and llm_model:
        endpoint = Endpoint(llm_url, llm_model, llm_options or "{}", llm_timeout_s, replies)
    elif (llm_url, llm_model, llm_options) != (None, None, None):
        raise UsageError("To use an LLM, give both --llm-url and --llm-model.")
    generator = LlmGenerator(endpoint, seed, llm_concurrency) if endpoint else RuleGenerator(seed)
    with output.only_ours_on_stdout():
        settings = BuildSettings(generator, _token_counter(model), max_tokens, limit, seed)
    job = Build(files, output_dir, Outcomes(outcomes or [], assume_successful), settings)
    try:
        with output.progress_bar("Reading", "files") as progress:
            runs = job.read(progress)
        with output.progress_bar("Building", "questions") as progress:
            built = build_tasks(runs, settings, progress)
        if endpoint:
            endpoint.log_requests()
        tasks = job.write(built)
    except UsageError:
        _print_files(job.reports, as_json)
        raise
    _print_files(job.reports, as_json)
    if not as_json:
        rows = [
            [t.template.task.name, t.template.ability, f"{len(t.rows):,}", str(len(t.shots))]
            for t in tasks
        ]
        print()
        output.print_table(["task", "ability", "items", "shots"], rows)
        output.print_text(f"To score them, set items to {output_dir}.")


def _token_counter(model: str | None) -> CountTokens:
    if model is None:
        return estimate_tokens
    codec = Codec(named_tokenizer(model))
    return lambda text: len(codec.prompts([text])[0])


def _print_files(reports: list[FileReport], as_json: bool) -> None:
    counts = ("runs", "actions", "items", "shots")
    if as_json:
        for report in reports:
            line = {name: getattr(report, name) for name in ("format", *counts, "left_out")}
            output.print_json({"file": str(report.file)} | line)
        return
    rows = [
        [report.name, report.format or "unread", *(f"{getattr(report, n):,}" for n in counts)]
        for report in reports
    ]
    if len(rows) > _FILES_SHOWN:
        totals = (sum(getattr(report, name) for report in reports) for name in counts)
        rows = [[f"{len(rows):,} files, which --json lists", "", *(f"{n:,}" for n in totals)]]
    output.print_table(["file", "format", *counts], rows)
