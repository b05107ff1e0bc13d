"""Name the ways in which a child differs from its parent, in words that mean the same for any two genomes."""

from collections.abc import Iterator, Mapping

from menndl.genome.genes import Genome

# What a report calls a setting, where that is not just its name.
_WORDS = {
    "side": "input size",
    "cut": "backbone stages",
    "frozen": "frozen stages",
    "source": "backbone",
    "shrink": "shrinking",
    "mix": "mixup",
    "erase": "erasing",
    "rotate": "rotation",
    "average": "weight averaging",
}
# Settings that a gene leaves out while they have these values.
_UNSTATED = {"dilation": 1}


def changes(parent: Genome, child: Genome) -> tuple[str, ...]:
    """List a child's differences, such as "channels up", "activation gelu" or "added dropout"."""
    found = [*_of_layers(parent, child), *_of_settings(vars(parent.training), vars(child.training))]
    whole = ("readout", "padding", "shrink")
    found += _of_settings(*({name: getattr(each, name) for name in whole} for each in (parent, child)))
    if parent.trunk and child.trunk:
        found += _of_settings(vars(parent.trunk) | {"architecture": ""}, vars(child.trunk) | {"architecture": ""})
    return tuple(dict.fromkeys(found))


def _of_layers(parent: Genome, child: Genome) -> Iterator[str]:
    before, after = ({(gene.id, gene.kind): gene for gene in each.genes} for each in (parent, child))
    for key, gene in before.items():
        if key in after:
            yield from _of_settings(_UNSTATED | gene.settings, _UNSTATED | after[key].settings)
        else:
            yield f"removed {_in_words(gene.kind)}"
    yield from (f"added {_in_words(gene.kind)}" for key, gene in after.items() if key not in before)


def _of_settings(before: Mapping[str, object], after: Mapping[str, object]) -> Iterator[str]:
    for name, new in after.items():
        old = before.get(name, new)
        if new == old:
            continue
        if isinstance(new, bool):
            yield f"{'with' if new else 'without'} {_in_words(name)}"
        elif isinstance(new, int | float) and isinstance(old, int | float):
            yield f"{_in_words(name)} {'up' if new > old else 'down'}"
        else:
            yield f"{_in_words(name)} {new}"


def _in_words(name: str) -> str:
    return _WORDS.get(name, name.replace("_", " "))
