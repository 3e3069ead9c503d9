"""From a graph's folder or a model's file to the graph that is compiled."""

from dataclasses import dataclass

from npuseal.build.build import Build
from npuseal.build.options import parse_shapes
from npuseal.conformance.links import lost_outputs
from npuseal.conformance.quantisation import judge_quantisation
from npuseal.conformance.results import Source, findings_in, require_accepted
from npuseal.conformance.user_vectors import Vectors, all_vectors
from npuseal.errors import unknown
from npuseal.frontends.yaml.load import load_graph, load_vectors
from npuseal.graph.model import Graph
from npuseal.graph.passes import run_passes
from npuseal.graph.validate import validate
from npuseal.importer import import_model
from npuseal.quantise.per_channel import with_one_scale


@dataclass(frozen=True)
class Read:
    graph: Graph
    vectors: Vectors  # with their ideal results
    notes: list[str]  # on how the graph differs from its source
    samples: bytes = b""  # frames of the user's data, which are run and not sealed


def read_source(build: Build) -> Read:
    options = build.options
    if build.model:
        imported = import_model(
            build.model,
            build.graph_name,
            calibrate=options.calibrate,
            preprocess=options.preprocess,
            takes_pixels=options.takes_pixels,
            method=options.method,
            budget=options.budget,
            target=build.target_name,
            project=build.project,
            settings=options,
            shapes=parse_shapes(map("=".join, options.shapes)),
            state=dict(options.state),
            stream=options.stream,
            tolerance=options.tolerance or 0,
            per_channel=options.per_channel,
            accept=options.accept,
            seal_samples=options.seals_samples,
        )
        vectors = all_vectors(imported.graph, "", imported.vectors.items())
        return Read(imported.graph, vectors, imported.notes, imported.samples)
    project, folder, generated = build.project, build.graph_folder, dict(build.generated)
    if not folder.is_dir():
        raise unknown("graph", folder.name, project.graphs())
    graph = run_passes(load_graph(project, build.graph_name, options.parameters, options.graphs, folder, generated))
    chosen = {"tolerance": options.tolerance, "per_channel": options.per_channel}
    graph = graph.replace(**{key: value for key, value in chosen.items() if value is not None})
    graph = _on_the_nn_engine(graph) if graph.per_channel == "nn" else graph
    source = graph.source or Source()
    results, accepted = [*source.results, *lost_outputs(graph.warnings)], {*options.accept, *source.accepted}
    require_accepted(f"{project.show(folder)} cannot be built as it is", results, accepted)
    return Read(graph, load_vectors(project, graph, folder, generated), [])


def _on_the_nn_engine(graph: Graph) -> Graph:
    """That rounds the weights again. The model is not at hand, so the cost is measured against the graph."""
    if (rewritten := with_one_scale(graph)) is graph:
        return graph
    validate(rewritten)
    source, (fidelity, results) = graph.source or Source(), judge_quantisation(graph, rewritten)
    fidelity = fidelity.model_copy(update={"against": "the graph before per_channel=nn"})
    changes = {"quantisation": (*results, *findings_in(source.quantisation)), "fidelity": fidelity}
    return rewritten.replace(source=source.model_copy(update=changes))
