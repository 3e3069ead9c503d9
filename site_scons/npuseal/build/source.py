"""From a graph's folder or a model's file to the graph that is compiled."""

from npuseal.build.build import Build
from npuseal.build.options import Options, parse_shapes
from npuseal.errors import unknown
from npuseal.frontends.models import import_model
from npuseal.frontends.yaml.load import load_graph, load_vectors
from npuseal.graph.model import Graph
from npuseal.graph.passes import run_passes
from npuseal.graph.per_channel import with_one_scale
from npuseal.graph.user_vectors import Vectors, all_vectors
from npuseal.graph.validate import validate


def read_source(build: Build) -> tuple[Graph, Vectors, list[str]]:
    """Returns the graph, its vectors with their ideal results, and notes on how it differs from its source."""
    options = build.options
    if build.model:
        imported = import_model(
            build.model,
            build.graph_name,
            calibrate=options.calibrate,
            method=options.method,
            shapes=parse_shapes(map("=".join, options.shapes)),
            state=dict(options.state),
        )
        graph, notes = _as_asked(imported.graph, options)
        return graph, all_vectors(graph, "", imported.vectors.items()), [*imported.notes, *notes]
    project, folder, generated = build.project, build.graph_folder, dict(build.generated)
    if not folder.is_dir():
        raise unknown("graph", folder.name, project.graphs())
    loaded = load_graph(project, build.graph_name, options.parameters, options.graphs, folder, generated)
    graph, notes = _as_asked(run_passes(loaded), options)
    return graph, load_vectors(project, graph, folder, generated), notes


def _as_asked(graph: Graph, options: Options) -> tuple[Graph, list[str]]:
    chosen = {"tolerance": options.tolerance, "per_channel": options.per_channel}
    graph = graph.replace(**{key: value for key, value in chosen.items() if value is not None})
    if graph.per_channel == "nn" and (rewritten := with_one_scale(graph)) is not graph:
        validate(rewritten)
        return rewritten, ["per_channel=nn has rounded the weights again; `npuseal evaluate` measures what that costs"]
    return graph, []
