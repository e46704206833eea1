"""How each stage's output travels: `connectors`, and the edges that choose among them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import filterfalse

from orchestrator.config import references, vllm_omni
from orchestrator.config.graph import ConnectorSpec, StageSpec
from orchestrator.config.naming import find_stage, no_such_stage
from orchestrator.config.section import Section
from orchestrator.errors import suggest

SHARED_MEMORY = "SharedMemoryConnector"
TCP = "TcpConnector"
BUILT_IN = (SHARED_MEMORY, TCP, *vllm_omni.NETWORK_CONNECTORS)
SIDES = {"input_connectors": "from_stage_", "output_connectors": "to_stage_"}
_ENDS = ("source_stage", "target_stage")
_THRESHOLD = "shm_threshold_bytes"

_Edge = tuple[int, int]


class Wiring:
    def __init__(
        self,
        root: Section,
        sections: Mapping[int, Section],
        stages: Sequence[StageSpec],
        adapter: vllm_omni.Adapter,
        folder: str | None,
    ) -> None:
        self._holders = (root, root.section("runtime"))
        self._sections = sections
        self._names = {stage.stage_id: stage.name for stage in stages}
        self._edges = {(source, s.stage_id) for s in stages for source in s.engine_input_source}
        self._adapter = adapter
        self._folder = folder

    def connectors(self, threshold: int) -> dict[int, ConnectorSpec]:
        """Each stage's connector, by its id."""
        self._check_edges()
        defined = self._definitions()
        unused = dict(defined)
        chosen: dict[int, list[ConnectorSpec]] = {stage_id: [] for stage_id in self._names}
        for section, key, edge in self._choices():
            self._require_edge(section, key, edge)
            name = section.data[key]
            if isinstance(name, dict):
                definition = section.section(key)
            elif isinstance(name, str) and name in defined:
                definition = defined[name]
                unused.pop(name, None)
            else:
                hint = suggest(str(name), defined) if defined else "Add it to runtime.connectors."
                raise section.error(key, f"no connector is named {name!r}. {hint}")
            self._add(chosen[edge[0]], self._connector(definition, threshold), section, key)
        for name, definition in unused.items():
            self._check_class(definition)
            self._adapter.idle(f"connectors.{name} (no edge uses it)")
        default = [ConnectorSpec(threshold=threshold)]
        return {key: self._choose(key, specs or default) for key, specs in chosen.items()}

    def _add(
        self, specs: list[ConnectorSpec], new: ConnectorSpec, section: Section, key: str
    ) -> None:
        if new in specs:
            return
        specs.append(new)
        if len(specs) > 1 and any(spec.kind == "own" for spec in specs):
            raise section.error(
                key,
                "another edge from this source names a different connector. A stage writes its "
                "output once, so name the same one on all of its edges.",
            )

    def _choose(self, stage_id: int, specs: Sequence[ConnectorSpec]) -> ConnectorSpec:
        """An output is written once, so its edges share the way that reaches furthest."""
        best = min(specs, key=lambda spec: (spec.kind != "tcp", spec.threshold))
        if len(specs) > 1:
            way = "tcp" if best.kind == "tcp" else f"shared memory from {best.threshold} bytes"
            self._adapter.notice(
                f"The edges from {self._label(stage_id)} name different connectors. "
                f"Its output is written once, so all use {way}."
            )
        return best

    def _definitions(self) -> dict[str, Section]:
        defined: dict[str, Section] = {}
        for holder in self._holders:
            if not isinstance(holder.data.get("connectors"), list):
                groups = [holder.section("connectors")]
            else:
                entries = [*filterfalse(self._describes_edge, holder.sections("connectors"))]
                defined |= {str(each.text("name")): each for each in entries if each.has("name")}
                groups = [each for each in entries if not each.has("name")]
            defined |= {str(name): group.section(name) for group in groups for name in group.data}
        return defined

    def _describes_edge(self, entry: Section) -> bool:
        """Check and set aside a list entry such as `{type: ..., source_stage: 0, target_stage: 1}`.

        It names no connector class, and the stages' `engine_input_source` makes the edge.
        """
        if not any(map(entry.has, _ENDS)):
            return False
        if not all(map(entry.has, _ENDS)):
            raise entry.error(None, "this connector needs both `source_stage` and `target_stage`.")
        source, reader = (self._stage(entry, key, entry.data[key]) for key in _ENDS)
        self._require_edge(entry, None, (source, reader))
        self._adapter.idle(f"connectors (stage {source} to stage {reader})")
        return True

    def _check_edges(self) -> None:
        for entry in (entry for holder in self._holders for entry in holder.sections("edges")):
            entry.allow(("from", "to", *vllm_omni.EDGE_KEYS))
            if not (entry.has("from") and entry.has("to")):
                raise entry.error(None, "an edge needs both `from` and `to`.")
            source, reader = (self._stage(entry, key, entry.data[key]) for key in ("from", "to"))
            self._require_edge(entry, None, (source, reader))
            self._adapter.set_aside(entry, vllm_omni.EDGE_KEYS, "edges.")

    def _choices(self) -> Iterable[tuple[Section, str, _Edge]]:
        """Each key that picks a connector, and the edge that it is for."""
        for stage_id, stage in self._sections.items():
            for side, prefix in SIDES.items():
                section = stage.section(side)
                for key in filter(section.has, section.data):
                    if not str(key).startswith(prefix):
                        cure = f"Write {prefix}N, with the other stage's id."
                        raise section.error(key, f"unknown key {key!r}. {cure}")
                    other = self._stage(section, key, key.removeprefix(prefix))
                    inward = side == "input_connectors"
                    yield section, key, (other, stage_id) if inward else (stage_id, other)

    def _stage(self, section: Section, key: str, reference: object) -> int:
        stage_id = find_stage(reference, self._names)
        if stage_id is None:
            raise section.error(key, no_such_stage(reference, self._names))
        return stage_id

    def _label(self, stage_id: int) -> str:
        return f"stage {stage_id} ({self._names[stage_id]})"

    def _require_edge(self, section: Section, key: str | None, edge: _Edge) -> None:
        if edge not in self._edges:
            raise section.error(
                key,
                f"{self._label(edge[1])} does not read from {self._label(edge[0])}. "
                "Add that source to its engine_input_source, or remove this entry.",
            )

    def _connector(self, definition: Section, threshold: int) -> ConnectorSpec:
        name = self._check_class(definition)
        if name in vllm_omni.NETWORK_CONNECTORS:
            self._adapter.notice(
                f"{name} is replaced by omni-run's own tcp connector; its `extra` has no effect."
            )
            return ConnectorSpec(kind="tcp", threshold=threshold)
        extra = definition.section("extra")
        threshold = extra.size(_THRESHOLD, threshold, least=0)
        args = {k: v for k, v in definition.arguments("extra").items() if k != _THRESHOLD}
        if name in BUILT_IN:
            self._adapter.set_aside(extra, args, "connectors.extra.")
            return ConnectorSpec(kind="tcp" if name == TCP else "shm", threshold=threshold)
        code = references.hook(definition, "name", self._folder)
        args = references.anchor_paths(args, self._folder)
        return ConnectorSpec(kind="own", threshold=threshold, code=code, args=args)

    def _check_class(self, definition: Section) -> str:
        definition.allow(("name", "extra"))
        name = definition.text("name")
        if name is None:
            raise definition.error(None, f"a connector needs a `name`, such as {SHARED_MEMORY}.")
        if name not in BUILT_IN and ":" not in name and "." not in name:
            hint = f"{suggest(name, BUILT_IN)} For your own, write file.py:Name."
            raise definition.error("name", f"{name!r} is not a built-in connector. {hint}")
        return name
