"""Routes through the graph, worked out once for each kind of request."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from graphlib import TopologicalSorter

from orchestrator.config.graph import CodeRef, Pipeline, StageSpec
from orchestrator.scheduler.state import Node, Plan, Route, SchedulerState
from orchestrator.wire.messages import EXPAND, SPLIT, WHOLE

_CALLER = StageSpec(stage_id=-1, name="prompt", stage_type=CodeRef(text="", name=""))


def make_board(pipeline: Pipeline, stepped: Collection[int]) -> SchedulerState:
    """`stepped` holds the ids of the `StepStage`s."""
    nodes = {
        spec.stage_id: Node(spec, position, spec.stage_id in stepped)
        for position, spec in enumerate(pipeline.stages)
    }
    caller = Node(_CALLER)
    for node in nodes.values():
        node.exact = node.stepped or not node.spec.runtime.max_retries
        for source in [nodes[each] for each in node.spec.engine_input_source] or [caller]:
            source.readers.append(node)
    for node in [*downstream_first(list(nodes.values())), caller]:
        for reader in node.readers:
            if _streams(node, reader):
                node.followers += [reader, *reader.followers]
        node.gates = [reader for each in (node, *node.followers) for reader in each.readers]
    limits = (pipeline.merge_limit, pipeline.companion_timeout_s)
    return SchedulerState(list(nodes.values()), caller, *limits)


def downstream_first(nodes: Sequence[Node]) -> list[Node]:
    return list(TopologicalSorter({node: node.readers for node in nodes}).static_order())


def make_plan(board: SchedulerState, finals: Collection[int], streamed: bool) -> Plan:
    """The stages that the final ones at these positions need."""
    routes: dict[Node, Route] = {}
    for node in [*downstream_first(board.nodes), board.caller]:
        is_caller = node is board.caller
        route = Route(node, node.position, final=node.position in finals)
        route.joins = max(1, len(node.spec.engine_input_source))
        for reader in (routes[each] for each in node.readers if each in routes):
            if _streams(node, reader.node) and (streamed or not is_caller):
                route.followers.append(reader)
            else:
                sources = reader.node.spec.engine_input_source
                route.readers.append(
                    (reader, 0 if is_caller else sources.index(node.spec.stage_id))
                )
        if node.spec.for_each:
            route.mode = SPLIT
        elif node.spec.prompt_expand_func is not None and route.readers:
            route.mode = EXPAND
        if len(route.readers) == 1 and not (route.final or route.followers or streamed):
            only = route.readers[0][0]
            if only.joins == 1 and only.mode == WHOLE and not (only.followers or only.node.stepped):
                route.onward = only
        if route.final or route.readers or route.followers:
            routes[node] = route
    return Plan(routes[board.caller], len(finals), streamed, frozenset(routes))


def _streams(source: Node, reader: Node) -> bool:
    gathers = source.spec.for_each or source.spec.prompt_expand_func is not None
    return bool(reader.spec.async_chunk) and not gathers
