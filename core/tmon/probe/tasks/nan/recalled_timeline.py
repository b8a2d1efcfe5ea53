"""Works out which module made each node of a graph whose forward pass ran with no hooks on modules."""

from __future__ import annotations

from itertools import pairwise

from ....common.names import TOP_LEVEL, common_module
from ...job.autograd_nodes import behind_casts
from ...job.models import Models, Site
from ...job.timeline import Timeline
from .graph import Graph


def recalled_timeline(graph: Graph, models: Models, began_nr: int | None, end_nr: int) -> Timeline:
    """Returns a timeline for a pass whose modules were not hooked.

    Call it just before backward. An earlier pass stands in, if it puts every parameter in its own module.
    """
    anchors = _users_of_parameters(graph, models)
    replayed = models.last_pass.replayed(began_nr, end_nr) if models.last_pass else None
    if replayed is not None and anchors and _agrees(replayed, anchors):
        timeline = replayed
    else:
        timeline = _between(anchors, models)
    timeline.may_hold_hooks = models.saves_through_hooks
    return timeline


def _users_of_parameters(graph: Graph, models: Models) -> list[tuple[int, list[Site]]]:
    """Returns the sequence number of each node that takes a parameter, with the modules that hold that parameter."""
    owners: dict[int, list[Site]] = {}
    for held in (held for model in models.all for held in model.parameters):
        owners.setdefault(id(held.get()), []).append(held.site)
    anchors = {}
    for node in graph.nodes:
        number = graph.number_of(node)
        if number is None or behind_casts(node, also=("View",)) is not node:
            continue
        for source, _ in node.next_functions:
            variable = getattr(behind_casts(source, also=("View",)), "variable", None)
            if variable is not None and id(variable) in owners:
                anchors[number] = owners[id(variable)]
    return sorted(anchors.items())


def _agrees(timeline: Timeline, anchors: list[tuple[int, list[Site]]]) -> bool:
    for number, owners in anchors:
        maker = timeline.maker_of(number)
        # A parameter may be used by a module that holds its owner, or outside the model, as in a penalty.
        holder = "" if maker is None or maker.name == TOP_LEVEL else f"{maker.name}."
        if not any(f"{owner.name}.".startswith(holder) for owner in owners):
            return False
    return any(timeline.maker_of(number) in owners for number, owners in anchors)


def _between(anchors: list[tuple[int, list[Site]]], models: Models) -> Timeline:
    """Makes a timeline that gives what ran between two parameters' ops to the innermost module that holds both."""
    by_name = {site.name: site for site in list(models.sites.values())}
    timeline = Timeline()
    timeline.complete = False
    known = [(number, owners[0]) for number, owners in anchors if len(owners) == 1]
    for (number, site), (_, following) in pairwise([*known, (0, None)]):
        same_model = following is not None and site is not None and following.model is site.model
        holder = by_name.get(common_module([site.name, following.name])) if site and following else None
        timeline.numbers += [number, number + 1]
        timeline.sites += [site, holder if same_model else None]
    return timeline
