"""Run a model with its approved parts in their bundles, and the rest in ONNX Runtime."""

import contextlib
import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self, get_args

import onnx_ir as ir
import onnxruntime

from npuseal import runtime
from npuseal.errors import InputError, RefusedError, unknown
from npuseal.execution.context import ExecutionContext
from npuseal.execution.settings import SANDBOXES, VIRTUAL, Settings
from npuseal.frontends.onnx.running import session_options
from npuseal.frontends.onnx.source import OnnxModel
from npuseal.frontends.onnx.values import DEQUANTISE, QUANTISE, UNTRANSLATED, constant_of, kind
from npuseal.graph.model import Array, Shape
from npuseal.onnx.audit import Audit, audit
from npuseal.onnx.candidates import CandidateBundle, load_candidates
from npuseal.onnx.placement import Placement, place
from npuseal.onnx.stages import CpuStage, PartStage, Ran, cut
from npuseal.project import Project
from npuseal.quantise import DEFAULT_METHOD, Method
from npuseal.regions import ImportOptions

Mode = Literal["strict", "hybrid", "cpu", "audit"]
File = str | os.PathLike[str]


@dataclass(eq=False, repr=False)
class Session:
    """Made by `open`. Threads take turns."""

    audit: Audit  # what may run where; `report` says what did
    mode: Mode
    inputs: list[str]
    outputs: list[str]
    _constants: dict[str, Array]  # outputs that no stage computes
    _stages: Sequence[CpuStage | PartStage]
    _runners: dict[CandidateBundle, runtime.Session]
    _closing: contextlib.ExitStack
    _turn: threading.Lock = field(default_factory=threading.Lock)
    _is_closed: bool = False

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Array]) -> list[Array]:
        """As in ONNX Runtime: the outputs that are named, in that order, or else all of them in the model's."""
        model, names = self.audit.model, output_names or self.outputs
        if self.mode == "audit":
            raise InputError(f"{model}: an audit session only reports", 'To run it, use "hybrid", "strict" or "cpu".')
        if set(input_feed) != set(self.inputs):
            raise InputError(f"{model}: expected the inputs {self.inputs}, found {list(input_feed)}")
        if strangers := [name for name in names if name not in self.outputs]:
            raise unknown("output", strangers[0], self.outputs)
        values = {name: array.copy() for name, array in self._constants.items()} | dict(input_feed)
        with self._turn:
            if self._is_closed:
                raise InputError(f"{model}: this session is closed")
            for stage in self._stages:
                stage.run(values)
        return [values[name] for name in names]

    def report(self) -> list[Ran]:
        """Where each stage has run so far, in the order in which they run."""
        with self._turn:
            return [stage.report() for stage in self._stages]

    @property
    def counters(self) -> dict[str, runtime.Counters]:
        """Of each bundle in use. It has one runner, however often its part occurs."""
        return {candidate.name: runner.counters for candidate, runner in self._runners.items()}

    def close(self) -> None:
        with self._turn:
            self._is_closed = True
            self._closing.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open(  # noqa: A001 - as in gzip.open
    model: File,
    target: str,
    mode: Mode = "cpu",
    device: str = VIRTUAL,
    *,
    calibrate: File | None = None,
    method: Method = DEFAULT_METHOD,
    shapes: Mapping[str, Shape] | None = None,
    bundles: Sequence[File] | None = None,
    trust: File | None = None,
    sandbox: str = SANDBOXES[0],
    timeout: float | None = None,
    options: onnxruntime.SessionOptions | None = None,
    project: Project | None = None,
) -> Session:
    """Open a TFLite or ONNX model. `shapes`, or the samples in `calibrate`, fix any sizes that it leaves open.

    `bundles` and `trust` are by default the project's. `timeout` is for one frame of one part, in seconds.
    """
    if mode not in get_args(Mode):
        raise unknown("mode", mode, get_args(Mode))
    project = project or Project.here()
    chip = project.target(target)
    context = ExecutionContext(Settings(device=device, sandbox=sandbox), project.device_records)
    paths = None if bundles is None else [Path(each) for each in bundles]
    candidates = load_candidates(project, target, paths, Path(trust) if trust else None)
    placement = place(
        Path(model), candidates, ImportOptions(Path(calibrate) if calibrate else None, method, shapes or {})
    )
    source, report, options = placement.source, audit(placement, chip), options or session_options()
    if mode != "audit":
        _require_translated(source)
    if mode == "strict":
        _require_all_placed(placement, report)
    stages: list[CpuStage | PartStage] = []
    runners: dict[CandidateBundle, runtime.Session] = {}
    constants = {y: array for y in source.outputs if (array := constant_of(source.value(y))) is not None}
    with contextlib.ExitStack() as closing:
        if placement.parts and mode in {"strict", "hybrid"}:
            for each in list(cut(placement, options)):  # all of ONNX Runtime's first: if it fails, no runner starts
                if isinstance(each, CpuStage):
                    stages.append(each)
                    continue
                if (candidate := each.candidate) not in runners:
                    runner = runtime.Session(each.verified, mode, context, timeout, carries_state=False)
                    runners[candidate] = closing.enter_context(runner)
                stages.append(PartStage(each, source, runners[candidate]))
        elif mode != "audit":  # an ONNX file as it is, so a batch may have any size
            whole = os.fspath(model) if type(source) is OnnxModel else ir.to_proto(source.model).SerializeToString()
            stages.append(CpuStage(whole, source.name, [node.name for node in report.nodes], options))
        return Session(report, mode, source.inputs, source.outputs, constants, stages, runners, closing.pop_all())


def _require_translated(source: OnnxModel) -> None:
    strangers = {node.op_type: node.doc_string for node in source.nodes if node.domain == UNTRANSLATED}
    if found := [f"{op} ({reason})" if reason else op for op, reason in sorted(strangers.items())]:
        hint = "Run the part's bundle with `npuseal.runtime`, and compute the rest in your application."
        raise RefusedError(f"{source.name}: ONNX Runtime cannot run {', '.join(found)}: there is no translation", hint)


def _require_all_placed(placement: Placement, report: Audit) -> None:
    """A bundle takes and gives codes, so the Q of a model's input and the DQ of its output may stay on the CPU."""
    source, flow, problems = placement.source, placement.flow, []
    for node, verdict in zip(placement.survey.nodes, report.nodes[len(source.folded) :], strict=True):
        is_entry = kind(node) == QUANTISE and flow.reads[node][0] in source.inputs
        is_exit = kind(node) == DEQUANTISE and flow.writes[node][0] in source.outputs
        if verdict.reason and not (is_entry or is_exit):
            problems.append(f"{verdict.op} {verdict.name!r}: {verdict.reason}")
    if problems or not placement.parts:
        title = f"{source.name}: strict: expected every operation in a bundle that is approved for {report.target}"
        more = [f"and {len(problems) - 20} more"] * (len(problems) > 20)
        hint = f'Use mode="hybrid", or see `npuseal onnx audit {source.name} --target {report.target}`.'
        raise RefusedError("\n".join([title, *problems[:20], *more]), hint)
