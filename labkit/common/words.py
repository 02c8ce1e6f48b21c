"""Lists, counts and ranks, in plain English."""

from collections.abc import Iterable

PARENT = -1  # stands where a rank would, for the process of a script that starts the ranks itself


def listed(words: Iterable[object], most: int = 8) -> str:
    """`a, b and c`, cut short when there are many."""
    items = [str(word) for word in words]
    if len(items) > most:
        items[most - 1 :] = [f"{len(items) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 3`, `ranks 0 and 1`, `ranks 0 to 6 and 8 to 1023`."""
    ordered = sorted(set(ranks))
    if ordered and ordered[0] == PARENT:
        return f"the parent and {name_ranks(ordered[1:])}" if ordered[1:] else "the parent"
    stretches: list[list[int]] = []
    for rank in ordered:
        if stretches and stretches[-1][-1] == rank - 1:
            stretches[-1].append(rank)
        else:
            stretches.append([rank])
    words = [word for run in stretches for word in ([f"{run[0]} to {run[-1]}"] if len(run) > 3 else map(str, run))]
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {listed(words, most=16)}"


def percent(share: float) -> str:
    """With two significant digits, however small it is."""
    return f"{100 * share:.2g}%" if share < 0.1 else f"{share:,.0%}"


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"
