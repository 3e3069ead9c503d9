"""What each stage reads and writes. Whatever can change a stage's output is listed here as its input."""

import functools
import hashlib
from dataclasses import dataclass
from pathlib import Path

from npuseal import files
from npuseal.build.options import Options
from npuseal.bundle.members import binaries_of, header_of
from npuseal.execution.settings import VIRTUAL
from npuseal.project import PACKAGE, Project, files_under, fingerprint
from npuseal.tools import BUILD_TOOLS, Tool

GRAPH = ("graph.json", "constants.bin")
VECTORS = ("vectors/inputs.bin", "vectors/expected.bin")
COMPILER = ("bin/compile", "policy/compile.json")
NBG = ("graph.nb", "nbg.json")
RUNS = {"compile": "runs/compile.json", "qualify": "runs/qualify.json"}  # where vendor code ran; never sealed


@dataclass(frozen=True)
class Layout:
    root: Path
    target: str
    graph: str

    @property
    def folder(self) -> Path:
        return self.root / "build" / self.target / self.graph

    @property
    def bundle(self) -> Path:
        return self.root / "dist" / f"{self.graph}-{self.target}.tar"


def sealed(graph: str, options: Options) -> tuple[str, ...]:
    compiler = () if options.nbg else COMPILER
    programs = ("bin/run", "policy/run.json", binaries_of(graph)["library"], header_of(graph), "policy/library.json")
    return ("graph.nb", *GRAPH, *VECTORS, "vectors/observed.bin", *compiler, *programs)


@dataclass(frozen=True)
class Stage:
    method: str  # of build.stages.Stages
    label: str
    reads: tuple[str, ...]
    writes: tuple[str | Path, ...]
    settings: tuple[object, ...]  # all else that it depends on
    is_shared: bool = True  # through the cache


def stages(project: Project, options: Options, layout: Layout) -> list[Stage]:
    folder = project.graph_folder(layout.graph)
    sources = [(str(path.relative_to(folder)), fingerprint([path])) for path in files_under(folder)]
    target = _digest(project.target_file(layout.target))
    policies = _policies(project)
    library, header = binaries_of(layout.graph)["library"], header_of(layout.graph)
    sdk = options.sdk and _sdk(options.sdk)
    cross = (target, sdk, options.sandbox, Tool.GCC_AARCH64.pin, Tool.TIM_VX_SDK.pin, _own_files("backend"))
    tools = [tool.pin for tool in BUILD_TOOLS]
    device = (
        target,
        sdk,
        options.device,
        options.sandbox,
        tools,
        _own_files("backend/native/bridge", "devices", "sandbox"),
        options.limits,
    )
    is_simulated = options.device == VIRTUAL  # what a live device did is never taken from elsewhere

    def check(name: str, *reads: str) -> Stage:
        """Never from the cache: what is run and sealed here is checked here."""
        return Stage(
            f"check_{name}", "policy", (*GRAPH, *reads), (f"policy/{name}.json",), (target, policies), is_shared=False
        )

    if options.nbg:
        get_nbg = [Stage("import_nbg", "import", GRAPH, (*NBG, RUNS["compile"]), (target, _content(options.nbg)))]
    else:
        get_nbg = [
            Stage("build_compile", "c++", GRAPH, ("bin/compile", "src/compile.cc"), cross),
            check("compile", "bin/compile"),
            Stage(
                "make_nbg",
                "compile",
                (*GRAPH, *COMPILER),
                (*NBG, RUNS["compile"]),
                (device, _content(options.compiler)),
                is_simulated,
            ),
        ]
    return [
        Stage("define", "graph", (), (*GRAPH, *VECTORS, "vectors/names.json"), (sources, options.parameters)),
        *get_nbg,
        Stage("build_run", "c++", ("graph.json", "graph.nb"), ("bin/run", "src/run.cc"), cross),
        check("run", "graph.nb", "bin/run"),
        Stage("build_library", "c++", (*GRAPH, "graph.nb"), (library, header, "src/library.cc"), cross),
        check("library", "graph.nb", library),
        Stage(
            "qualify",
            "qualify",
            ("graph.json", *VECTORS, "vectors/names.json", *NBG, "bin/run", "policy/run.json"),
            ("qualification.json", "vectors/observed.bin", RUNS["qualify"]),
            device,
            is_simulated,
        ),
        Stage(
            "seal",
            "seal",
            (*sealed(layout.graph, options), "nbg.json", "qualification.json", *RUNS.values()),
            (layout.bundle,),
            (target, sdk, policies, tools),
            is_shared=False,  # so whatever came from the cache is verified here
        ),
    ]


@functools.cache
def own_code() -> str:
    """An input of every stage, since SCons does not notice a change in a function that an action calls."""
    return fingerprint(path for path in _package_files() if path.suffix == ".py" and path.parent.name != "cli")


@functools.cache
def _package_files() -> list[Path]:
    return [path for path in files_under(PACKAGE) if not path.is_relative_to(PACKAGE / "defaults")]


@functools.cache
def _own_files(*folders: str) -> str:
    return fingerprint(
        path for path in _package_files() if any(path.is_relative_to(PACKAGE / each) for each in folders)
    )


@functools.cache
def _digest(path: Path) -> str:
    return fingerprint([path])


def _content(path: Path | None) -> str | None:
    return hashlib.sha256(files.read(path)).hexdigest() if path else None


@functools.cache
def _sdk(folder: Path) -> str:
    return fingerprint(path for name in ("include", "lib", "lib64") for path in files_under(folder / name))


@functools.cache
def _policies(project: Project) -> str:
    return fingerprint(path for name in binaries_of("") for path in project.policy_files(name))
