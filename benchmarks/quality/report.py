"""The tables and the plot. A cell that hasn't run yet is shown as such."""

import math
from statistics import mean, stdev

from benchmarks.quality.grid import SWEEP

DATA = {"fixed": "Fixed data", "growing": "Data that grows"}


def tables(grid, domain):
    lines = []
    for data, title in DATA.items():
        columns = ["Peers", "Arm", "Rate, momentum", "Seeds", "Test", *([domain] if domain else [])]
        columns += ["Against dense", "Against DiLoCo", "Re-routed"]
        lines += [f"{title}:", "", _row(columns), "|--:|---|---|" + "--:|" * (len(columns) - 3)]
        cells = [cell for cell in grid.cells() if cell.data == data]
        for cell in cells:
            _, (rates, to_try, trials) = grid.tuning(cell)
            results, arm = grid.results(cell), grid.arms(cell.peers)[cell.arm]
            shown = f"{rates.learning_rate:g}, {rates.momentum:g}"
            shown += f" ({trials} of {grid.budget} tried)" if to_try else ""
            figures = [_spread(results, name) for name in ("test", *(["domain"] if domain else []))]
            figures += [_against(grid, cell, cells, name) for name in ("dense", "diloco")]
            figures += [_spread(results, "rerouted")]
            seeds = f"{len(results)} of {cell.seeds}" if len(results) < cell.seeds else cell.seeds
            lines.append(_row([cell.peers, arm.title, shown if results else "", seeds, *figures]))
        lines.append("")
    return "\n".join(lines)


def plot(grid, file):
    from matplotlib.figure import Figure  # only this needs the `plot` extra

    figure = Figure((9, 4), layout="constrained")
    for axes, (data, title) in zip(figure.subplots(1, 2), DATA.items(), strict=True):
        cells = [cell for cell in grid.cells() if (cell.data == data or cell.peers == SWEEP[-1]) and grid.results(cell)]
        for number, (name, arm) in enumerate(grid.arms(SWEEP[0]).items()):
            found = {cell.peers: _values(grid.results(cell), "test") for cell in cells if cell.arm == name}
            spreads = [stdev(each) if len(each) > 1 else 0 for each in found.values()]
            style = {"marker": "osD^vP*X"[number], "color": f"C{number}", "capsize": 3, "label": arm.title}
            axes.errorbar(list(found), list(map(mean, found.values())), spreads, **style)
        axes.set(
            title=title, xlabel="Peers", ylabel="Test perplexity", xticks=SWEEP, xlim=(SWEEP[0] - 1, SWEEP[-1] + 1)
        )
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(file, dpi=100)


def _values(results, name):
    return [each[name]["perplexity"] for each in results.values() if name in each]


def _spread(results, name):
    if not (values := _values(results, name)):
        return "not run" if name == "test" else ""
    return f"{mean(values):.1f}" + (f" ± {stdev(values):.1f}" if len(values) > 1 else "")


def _against(grid, cell, cells, arm):
    """Seed by seed. A dense model at equal steps is the same for any number of peers, if the data is."""
    alike = [each for each in cells if each.arm == arm and each != cell]
    other = next((each for each in alike if each.peers == cell.peers or (arm, cell.data) == ("dense", "fixed")), None)
    ours, theirs = grid.results(cell), grid.results(other) if other else {}
    ratios = [ours[seed]["test"]["perplexity"] / theirs[seed]["test"]["perplexity"] for seed in ours.keys() & theirs]
    return f"{math.prod(ratios) ** (1 / len(ratios)) - 1:+.1%}" if ratios else ""


def _row(cells):
    return f"| {' | '.join(map(str, cells))} |"
