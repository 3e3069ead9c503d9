"""A bundle's sealed profile, with shares and totals: what `npuseal profile` prints and the report draws."""

from collections.abc import Sequence
from typing import Literal

from npuseal.analysis.tables import format_table, name_nodes
from npuseal.backend.chip.profile import ENGINES, Engine, Layer
from npuseal.bundle.archive import ALTERED
from npuseal.bundle.seal import Bundle
from npuseal.errors import BlockedError, RefusedError
from npuseal.schema import Model, Name, Sha256
from npuseal.text import count, format_facts

SLOWEST = 10
ESTIMATES = "These are the vendor's estimates, not measurements."
SHADERS = "Its figures for the shader cores are unreliable, and can be far too low."


class LayerCost(Layer):
    ops: tuple[str, ...]  # of its nodes
    share: float  # of all cycles, from 0 to 1
    is_wide: bool  # whether its result is int16

    @property
    def work(self) -> str:
        return ("+".join(dict.fromkeys(self.ops)) or "copy") + " in 16 bits" * self.is_wide

    @property
    def label(self) -> str:
        return name_nodes(self.nodes) if self.nodes else "(added by the vendor)"


class EngineCost(Model):
    layers: int
    cycles: int
    share: float
    read_bytes: int
    write_bytes: int


class Costs(Model):
    bundle: Sha256
    graph: Name
    target: Name
    source: Literal["vendor-estimate"] = "vendor-estimate"
    cycles: int
    clock_mhz: int
    read_bytes: int
    write_bytes: int
    nbg_bytes: int
    pool_bytes: int
    sram_bytes: int
    engines: dict[Engine, EngineCost]
    layers: tuple[LayerCost, ...]
    warnings: tuple[str, ...]

    @property
    def caution(self) -> str:
        return f"{ESTIMATES} {SHADERS}" if self.engines["shader"].layers else ESTIMATES

    @property
    def slowest(self) -> list[tuple[int, LayerCost]]:
        """With their numbers."""
        return sorted(enumerate(self.layers, 1), key=lambda pair: -pair[1].cycles)[:SLOWEST]

    def facts(self) -> dict[str, str]:
        time = f", or {self.cycles / self.clock_mhz:,.1f} µs at {self.clock_mhz:,} MHz" if self.clock_mhz else ""
        engines: dict[str, str] = {
            name: f"{count(each.cycles, 'cycle')} ({each.share:.1%}) in {count(each.layers, 'layer')}"
            for name, each in self.engines.items()
            if each.layers
        }
        sram = f"{self.sram_bytes:,}" if self.sram_bytes else "not reported"
        return {
            "total": count(self.cycles, "cycle") + time,
            **engines,
            "traffic": f"{count(self.read_bytes, 'byte')} read from main memory, {self.write_bytes:,} written",
            "memory": f"NBG {count(self.nbg_bytes, 'byte')}, pool {self.pool_bytes:,}, SRAM {sram}",
        }

    def describe(self) -> str:
        rows = [["layer", "engine", "cycles", "share", "read", "written", "operation", "node"]]
        for number, each in enumerate(self.layers, 1):
            figures = f"{each.cycles:,}", f"{each.share:.1%}", f"{each.read_bytes:,}", f"{each.write_bytes:,}"
            rows.append([str(number), each.engine, *figures, each.work, each.label])
        facts = self.facts() | {"note": self.caution} | ({"warning": "\n".join(self.warnings)} if self.warnings else {})
        title = f"{self.graph} for {self.target}: the vendor's estimates for one frame"
        return "\n".join([title, format_table(rows, "><>>>><<"), format_facts("", facts)])


def costs_of(bundle: Bundle) -> Costs:
    """Raises BlockedError if the bundle holds no profile."""
    manifest, profile = bundle.manifest, bundle.profile
    if profile is None:
        raise _no_profile(bundle)
    if not profile.fits(bundle.graph):
        raise RefusedError(f"{bundle.source}: profile.json names nodes that its graph does not have", ALTERED)
    ops, cycles = {node.name: node.op for node in bundle.graph.nodes}, profile.cycles or 1
    wide = {node.name for node in bundle.graph.nodes if bundle.graph.by_name[node.outputs[0]].dtype == "int16"}

    def total(layers: Sequence[Layer]) -> EngineCost:
        sums = {key: sum(getattr(each, key) for each in layers) for key in ("cycles", "read_bytes", "write_bytes")}
        return EngineCost(layers=len(layers), share=sums["cycles"] / cycles, **sums)

    return Costs(
        bundle=bundle.digest,
        graph=manifest.graph,
        target=manifest.target,
        **total(profile.layers).model_dump(exclude={"layers", "share"}),
        **profile.model_dump(include={"clock_mhz", "pool_bytes", "sram_bytes"}),
        nbg_bytes=len(bundle.member("graph.nb")),
        engines={name: total([each for each in profile.layers if each.engine == name]) for name in ENGINES.values()},
        layers=tuple(
            LayerCost(
                **dict(each),
                ops=tuple(ops[name] for name in each.nodes),
                share=each.cycles / cycles,
                is_wide=not wide.isdisjoint(each.nodes),
            )
            for each in profile.layers
        ),
        warnings=manifest.warnings,
    )


def _no_profile(bundle: Bundle) -> BlockedError:
    reason = "only the simulator's compiler gives estimates, and another one made its NBG"
    hint = "Build the graph for a simulated target, or time this bundle with `npuseal run BUNDLE bench --device URL`."
    if bundle.manifest.origin == "imported":
        reason = "its NBG was imported, and the estimates come from the compile"
    elif bundle.manifest.origin == "simulator" and bundle.manifest.format > 1:
        reason, hint = "the simulator listed no layers, as happens with device=URL", "Build it on the virtual device."
    elif bundle.manifest.origin == "simulator":
        reason, hint = "it has format 1, which holds none", "Build it again."
    return BlockedError(f"{bundle.source} has no profile: {reason}", hint)
