"""Turns results into the tables of the manual's page, and into lines for the terminal."""

from collections.abc import Iterable, Sequence

from .catalog import COMPARED, FIGURES, OWN, PEER_NAMES, WITHOUT_TARGET
from .figures import Figure, Source, significant
from .results import Results

BEGIN = "<!-- Figures begin: `make bench` writes them. -->"
END = "<!-- Figures end. -->"
_ABSENT = "-"


def rewrite(page: str, results: Results) -> str:
    """`page` with the text between its markers replaced."""
    before, begin, rest = page.partition(BEGIN)
    _, end, after = rest.partition(END)
    if not (begin and end):
        raise ValueError(f"the page must have the lines {BEGIN} and {END}, in that order")
    return f"{before}{BEGIN}\n\n{render(results)}\n\n{END}{after}"


def render(results: Results) -> str:
    targeted = (*COMPARED, *OWN)
    met = sum(v.met for figure in targeted if (v := figure.verdict(results)))
    parts = [
        "![Tailrace beside Kafka, NATS and Redis](benchmarks.svg)",
        "### Targets",
        f"{met} of {len(targeted)} targets are met. Each figure is a median, and ± is half the"
        " range of its runs. *Within noise* marks a verdict that the best and the worst runs"
        " would not agree on.",
        _table(
            ["Work", "Tailrace", "Target", "Measured against", "Reached", "Verdict"],
            (_target_cells(figure, results) for figure in targeted),
        ),
        "### Beside every peer",
        "The best figure of each row is bold. Tailrace always syncs.",
        _table(
            ["Work", "Tailrace", *PEER_NAMES.values()],
            (_peer_cells(figure, results) for figure in COMPARED),
        ),
        "### Without a target",
        _table(
            ["Work", "Measured"],
            ([f.label, _shown(f, f.source, results)] for f in WITHOUT_TARGET),
        ),
        "### Measured with",
        _table(["What", "Value"], _setting(results)),
    ]
    if failures := _failures(results):
        parts += ["### Failed runs", _table(["Row", "Entry", "Error"], failures)]
    return "\n\n".join(parts)


def row_lines(row: str, results: Results) -> list[str]:
    """One row's figures, with the peers' and the verdicts."""
    lines = []
    for figure in FIGURES:
        if figure.source.row == row and figure.source.summary(results):
            line = f"  {figure.label.replace('`', '')}: {_shown(figure, figure.source, results)}"
            if figure.verdict(results):
                *_, target, against, reached, verdict = _target_cells(figure, results)
                line += f"; {verdict.replace('*', '')}: {reached}, target {target} ({against})"
            lines.append(line.removesuffix(f" ({_ABSENT})"))
    compared = {(f.source.metric): f for f in COMPARED if f.source.row == row}
    for figure in compared.values():
        for peer, name in PEER_NAMES.items():
            source = figure.source._replace(entry=peer)
            if source.summary(results):
                lines.append(f"    {name} ({source.metric}): {_shown(figure, source, results)}")
    return lines + [f"  {name} FAILED: {error}" for name, error in results[row].errors.items()]


def _shown(figure: Figure, source: Source, results: Results, *, unit: bool = True) -> str:
    summary = source.summary(results)
    if summary is None:
        failed = source.row in results and source.entry in results[source.row].errors
        return "failed" if failed else _ABSENT
    median = figure.unit.show(summary.median)
    if not unit:
        median = median.removesuffix(f" {figure.unit.name}")
    return f"{median} ±{summary.spread:.0%}"


def _target_cells(figure: Figure, results: Results) -> list[str]:
    target, verdict = figure.target, figure.verdict(results)
    assert target is not None
    sign = "≥" if target.at_least else "≤"
    if target.baseline:
        wanted = f"{sign} {target.bound:g}x {target.baseline_name}"
        against = _shown(figure, target.baseline, results)
        reached = f"{significant(verdict.reached)}x" if verdict else _ABSENT
    else:
        wanted, against = f"{sign} {figure.unit.show(target.bound)}", _ABSENT
        reached = figure.unit.show(verdict.reached) if verdict else _ABSENT
    word = "not measured"
    if verdict:
        word = ("met" if verdict.met else "**missed**") + (
            "" if verdict.clear else ", within noise"
        )
    return [figure.label, _shown(figure, figure.source, results), wanted, against, reached, word]


def _peer_cells(figure: Figure, results: Results) -> list[str]:
    assert figure.target is not None
    sources = [figure.source, *(figure.source._replace(entry=peer) for peer in PEER_NAMES)]
    medians = {source: s.median for source in sources if (s := source.summary(results))}
    best = (max if figure.target.at_least else min)(medians.values(), default=None)
    cells = [f"{figure.label} ({figure.unit.name})"]
    for source in sources:
        cell = _shown(figure, source, results, unit=False)
        cells.append(f"**{cell}**" if source in medians and medians[source] == best else cell)
    return cells


def _setting(results: Results) -> list[list[str]]:
    """Rows that were measured apart may differ, and then every value is given."""
    values: dict[str, dict[str, None]] = {}
    for measurement in results.values():
        for name, value in measurement.setting.items():
            values.setdefault(name, {})[value] = None
    return [[name, "; ".join(seen)] for name, seen in values.items()]


def _failures(results: Results) -> list[list[str]]:
    return [
        [row, entry, f"`{error.replace('`', chr(39))}`"]
        for row, measurement in results.items()
        for entry, error in measurement.errors.items()
    ]


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [titles, ["---"] * len(titles), *rows]
    return "\n".join(
        "| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines
    )
