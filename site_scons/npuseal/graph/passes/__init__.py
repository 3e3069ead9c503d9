"""Rewrites of a graph, which keep its inputs, its outputs and every code of those. A second run changes nothing."""

import logging
from collections.abc import Callable

from npuseal.errors import RefusedError
from npuseal.graph.errors import FieldError
from npuseal.graph.model import Graph
from npuseal.graph.passes.activations import remove_redundant_activations
from npuseal.graph.passes.axes import fold_axes
from npuseal.graph.passes.biases import add_zero_biases
from npuseal.graph.passes.ceilings import lift_channels_to_their_ceilings, move_ceilings_into_ranges
from npuseal.graph.passes.pads import fold_pads
from npuseal.graph.passes.reshapes import merge_reshapes
from npuseal.graph.passes.transposed_convolutions import expand_transposed_convolutions
from npuseal.graph.passes.transposes import cancel_transposes, fold_transposes_into_weights
from npuseal.graph.validate import validate

logger = logging.getLogger(__name__)

PASSES: tuple[Callable[[Graph], Graph], ...] = (
    remove_redundant_activations,
    expand_transposed_convolutions,
    add_zero_biases,
    merge_reshapes,  # a Reshape that does nothing would keep two Transposes apart
    cancel_transposes,
    fold_transposes_into_weights,
    fold_pads,
    move_ceilings_into_ranges,
    lift_channels_to_their_ceilings,
    fold_axes,
    merge_reshapes,
)


def tidy(graph: Graph) -> Graph:
    """Those passes that bring layers together, for a graph that has yet to be quantised."""
    return fold_pads(merge_reshapes(cancel_transposes(merge_reshapes(expand_transposed_convolutions(graph)))))


def run_passes(graph: Graph) -> Graph:
    _print(graph)
    for rewrite in () if graph.is_contract else PASSES:
        before, graph = graph, rewrite(graph)
        logger.info("%s: %s: %d nodes to %d", graph.name, rewrite.__name__, len(before.nodes), len(graph.nodes))
        if graph is not before:
            try:
                validate(graph)
            except FieldError as error:
                message = f"the pass {rewrite.__name__} broke the graph {graph.name}: {error.message}"
                raise RefusedError(message, "This is a fault in npuseal, not in the graph.") from None
            _print(graph)
    return graph


def _print(graph: Graph) -> None:
    if logger.isEnabledFor(logging.DEBUG):
        logger.debug("the graph %s is now:\n%s", graph.name, graph.describe())
