"""The tables: each case against tuned DiLoCo, and then each source. Ratios are taken seed by seed."""

from statistics import geometric_mean, mean, stdev

from benchmarks.quality.grid import ARMS, CASES


def tables(grid):
    lines = _header("Case", "Seeds", "Paths", "DiLoCo", "Routed once", "Each window", "Tokens", "Rates: DiLoCo; auto")
    found = {case: pairs for case in CASES if (pairs := _pairs(grid, case))}
    for case, pairs in found.items():
        base = [theirs["test"]["perplexity"] for theirs, _ in pairs]
        paths = ", ".join(dict.fromkeys(str(ours["paths"]) for _, ours in pairs))
        against = (
            _against(pairs, lambda each, name=name: each["test"][name]) for name in ("perplexity", "each_window")
        )
        tokens = f"{geometric_mean(ours['trained'] / theirs['trained'] for theirs, ours in pairs):.3f}"
        rates = "; ".join(", ".join(f"{each:g}" for each in grid.tuning(case, arm).best) for arm in ARMS)
        lines.append(_row(case.title, len(pairs), paths, _spread(base, "{:.1f}"), *against, tokens, rates))
    tuned = {case: pairs for case, pairs in found.items() if case.is_tuned}
    lines += ["", *_header("Source", *(f"{case.title}, {how}" for case in tuned for how in ("once", "each window")))]
    for source in next((pairs[0][0]["test"]["sources"] for pairs in tuned.values()), ()):
        figures = [
            _against(pairs, lambda each, source=source, name=name: each["test"]["sources"][source][name])
            for pairs in tuned.values()
            for name in ("perplexity", "each_window")
        ]
        lines.append(_row(source, *figures))
    return "\n".join([*lines, ""])


def _pairs(grid, case):
    theirs, ours = (grid.results(case, arm) for arm in ARMS)
    return [(theirs[seed], ours[seed]) for seed in sorted(theirs.keys() & ours.keys())]


def _against(pairs, figure):
    return _spread([100 * (figure(ours) / figure(theirs) - 1) for theirs, ours in pairs], "{:+.1f}%")


def _spread(values, form):
    return form.format(mean(values)) + (f" ± {stdev(values):.1f}" if len(values) > 1 else "")


def _header(*names):
    return [_row(*names), "|---|" + "--:|" * (len(names) - 1)]


def _row(*cells):
    return f"| {' | '.join(map(str, cells))} |"
