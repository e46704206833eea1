"""Chooses the connector that carries each stage's output.

`connectors` defines connectors by name, and a stage's `input_connectors` or `output_connectors`
picks one for an edge. A stage writes its output once, so all its edges must share one connector.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from orchestrator.config import vllm_omni
from orchestrator.config.builder import references
from orchestrator.config.graph import ConnectorSpec, Pipeline, StageSpec
from orchestrator.config.naming import find_stage, no_such_stage
from orchestrator.config.section import Section
from orchestrator.config.values import Arguments, SizeOrZero, Text
from orchestrator.errors import suggest

SHARED_MEMORY = "SharedMemoryConnector"
TCP = "TcpConnector"
BUILT_IN = (SHARED_MEMORY, TCP, *vllm_omni.NETWORK_CONNECTORS)
SIDES = {"input_connectors": "from_stage_", "output_connectors": "to_stage_"}
_THRESHOLD = "shm_threshold_bytes"


class ConnectorChooser:
    def __init__(
        self,
        pipeline: Pipeline,
        root: Section,
        sections: Mapping[int, Section],
        translator: vllm_omni.Translator,
    ) -> None:
        self._pipeline = pipeline
        self._holders = (root, root.section("runtime"))  # Both may have `connectors` and `edges`.
        self._sections = sections
        self._stages = {stage.stage_id: stage for stage in pipeline.stages}
        self._translator = translator

    def stages_with_connectors(self) -> list[StageSpec]:
        for entry in (entry for holder in self._holders for entry in holder.sections("edges")):
            entry.allow(("from", "to", *vllm_omni.EDGE_KEYS))
            self._check_edge(entry, "an edge", "from", "to")
            self._translator.ignore(entry, vllm_omni.EDGE_KEYS, "edges.")
        defined = self._definitions()
        unused = dict(defined)
        picked: dict[int, list[ConnectorSpec]] = {stage_id: [] for stage_id in self._stages}
        for section, key, source in self._picks():
            name = section.data[key]
            if not isinstance(name, dict) and not (isinstance(name, str) and name in defined):
                hint = suggest(str(name), defined) if defined else "Add it to runtime.connectors."
                raise section.error(key, f"no connector is named {name!r}. {hint}")
            unused.pop(str(name), None)
            spec = self._connector(defined.get(str(name)) or section.section(key))
            if spec not in (specs := picked[source]):
                specs.append(spec)
            if len(specs) > 1 and any(each.kind == "own" for each in specs):
                raise section.error(
                    key,
                    "another edge from this source names a different connector. A stage writes its "
                    "output once, so name the same one on all of its edges.",
                )
        for name, definition in unused.items():
            _class_name(definition)
            self._translator.ignored.add(f"connectors.{name} (no edge uses it)")
        return [self._with_best(stage, picked[key]) for key, stage in self._stages.items()]

    def _with_best(self, stage: StageSpec, specs: Sequence[ConnectorSpec]) -> StageSpec:
        """Of several built-in connectors TCP wins, since it reaches every host."""
        default = ConnectorSpec(threshold=self._pipeline.shm_threshold_bytes)
        best = min(specs, key=lambda spec: (spec.kind != "tcp", spec.threshold), default=default)
        if len(specs) > 1:
            way = "tcp" if best.kind == "tcp" else f"shared memory from {best.threshold} bytes"
            self._translator.remarks.append(
                f"The edges from {stage.label} name different connectors. "
                f"Its output is written once, so all use {way}."
            )
        return replace(stage, connector=best)

    def _definitions(self) -> dict[str, Section]:
        """`connectors` is a mapping by name, or in vLLM-Omni's files a list of three forms."""
        defined: dict[str, Section] = {}
        for holder in self._holders:
            is_list = isinstance(holder.data.get("connectors"), list)
            for entry in (
                holder.sections("connectors") if is_list else [holder.section("connectors")]
            ):
                if is_list and (entry.has("source_stage") or entry.has("target_stage")):
                    edge = self._check_edge(entry, "this connector", "source_stage", "target_stage")
                    self._translator.ignored.add("connectors (stage {} to stage {})".format(*edge))
                elif is_list and entry.has("name"):
                    defined[entry.get("name", Text)] = entry
                else:
                    defined |= {str(name): entry.section(name) for name in entry.data}
        return defined

    def _picks(self) -> Iterable[tuple[Section, str, int]]:
        """Each key that picks a connector for an edge, with the id of that edge's source."""
        for stage_id, stage in self._sections.items():
            for side, prefix in SIDES.items():
                section = stage.section(side)
                for key in filter(section.has, section.data):
                    if not str(key).startswith(prefix):
                        fix = f"Write {prefix}N, with the other stage's id."
                        raise section.error(key, f"unknown key {key!r}. {fix}")
                    other = key.removeprefix(prefix)
                    ends = (other, stage_id) if side == "input_connectors" else (stage_id, other)
                    yield section, key, self._find_edge(section, key, ends)[0]

    def _check_edge(self, entry: Section, what: str, source: str, reader: str) -> list[int]:
        if not (entry.has(source) and entry.has(reader)):
            raise entry.error(None, f"{what} needs both `{source}` and `{reader}`.")
        return self._find_edge(entry, None, (entry.data[source], entry.data[reader]))

    def _find_edge(self, section: Section, key: str | None, ends: Iterable[object]) -> list[int]:
        """The ids of a source and its reader, each given by id or name. The edge must exist."""
        names, ids = {stage_id: stage.name for stage_id, stage in self._stages.items()}, []
        for end in ends:
            if (stage_id := find_stage(end, names)) is None:
                raise section.error(key, no_such_stage(end, names))
            ids.append(stage_id)
        source, reader = (self._stages[stage_id] for stage_id in ids)
        if source.stage_id not in reader.engine_input_source:
            raise section.error(
                key,
                f"{reader.label} does not read from {source.label}. "
                "Add that source to its engine_input_source, or remove this entry.",
            )
        return ids

    def _connector(self, definition: Section) -> ConnectorSpec:
        name, folder = _class_name(definition), self._pipeline.folder
        threshold = self._pipeline.shm_threshold_bytes
        if name in vllm_omni.NETWORK_CONNECTORS:
            self._translator.remarks.append(
                f"{name} is replaced by omni-run's own tcp connector; its `extra` has no effect."
            )
            return ConnectorSpec(kind="tcp", threshold=threshold)
        extra = definition.section("extra")
        threshold = extra.get(_THRESHOLD, SizeOrZero, threshold)
        args = {k: v for k, v in definition.get("extra", Arguments, {}).items() if k != _THRESHOLD}
        if name in BUILT_IN:
            self._translator.ignore(extra, args, "connectors.extra.")
            return ConnectorSpec(kind="tcp" if name == TCP else "shm", threshold=threshold)
        code = references.hook(definition, "name", folder)
        args = references.anchor_paths(args, folder)
        return ConnectorSpec(kind="own", threshold=threshold, code=code, args=args)


def _class_name(definition: Section) -> str:
    definition.allow(("name", "extra"))
    name: str | None = definition.get("name", Text)
    if name is None:
        raise definition.error(None, f"a connector needs a `name`, such as {SHARED_MEMORY}.")
    if name not in BUILT_IN and ":" not in name and "." not in name:
        hint = f"{suggest(name, BUILT_IN)} For your own, write file.py:Name."
        raise definition.error("name", f"{name!r} is not a built-in connector. {hint}")
    return name
