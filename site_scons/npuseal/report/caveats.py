"""What is not proven of one bundle, the gravest first."""

from collections.abc import Iterator

from npuseal.bundle.manifest import STAND_INS
from npuseal.report.review import Review
from npuseal.targets.runtimes import RUNTIMES
from npuseal.text import count

Caveats = Iterator[tuple[str, str]]  # what is not proven, and why not


def caveats(review: Review) -> dict[str, str]:
    return dict(each for topic in (_running, _making, _exactness, _results, _checking) for each in topic(review))


def _running(review: Review) -> Caveats:
    target, qualification = review.verified.target, review.bundle.manifest.qualification
    if not (modes := review.passed_on_hardware):
        sealed = "The sealed run was on the vendor's simulator"
        if qualification.ran_on is None:
            sealed = f"It was sealed without a run: {qualification.reason}"
        elif qualification.ran_on == "device":
            sealed = "It claims a run on a device"
        yield "That it works on hardware", f"{sealed}. No evidence shows a pass on a device."
    elif "qualify" not in modes:
        yield "That it is right on hardware", "It ran on a device, but has not passed qualify on one."
    if qualification.nbg == "twin" and "qualify" not in modes:
        yield "That the shipped NBG computes rightly", f"It has not run. What ran is {STAND_INS['twin']}."
    if review.verified.nbg.is_simulation_mode and target.mode == "export":
        yield "That it is for the real chip", "It was compiled in simulation mode. Build it again."
    if failed := sum(each.verdict == "failed" for each in review.evidence):
        yield "That it always finishes", f"The evidence holds {count(failed, 'failed run')}."
    operations = {node.op for node in review.bundle.graph.nodes}
    if "qualify" not in modes and (unproven := sorted(operations.difference(target.proven_operations))):
        yield "Its operations on this chip", f"The target {target.name} does not list as proven: {', '.join(unproven)}."
    if lacking := {mode: what for mode, what in (("bench", "speed"), ("soak", "endurance")) if mode not in modes}:
        yield f"Its {' and '.join(lacking.values())}", f"No {' or '.join(lacking)} has passed on a device."


def _making(review: Review) -> Caveats:
    manifest = review.bundle.manifest
    if manifest.origin == "imported":
        unseen = "It was imported. npuseal checked its structure, product and tensors, and did not see it compiled."
        if review.verified.nbg.crc_valid is None:
            unseen += " Its version has no CRC, so damage before the import could go unnoticed."
        yield "Where the NBG came from", unseen
    if review.bundle.graph.is_contract:
        yield (
            "What the NBG computes",
            "The graph is a bare contract, so there is no reference. Any expected outputs are the importer's own.",
        )
    if manifest.runtime != "timvx":
        real = RUNTIMES[manifest.runtime].title
        yield "That it fits the device's driver", f"It was linked against an interface library, not the real {real}."
    elif manifest.linked_against == "interface":
        yield "That it fits the device's TIM-VX", "It was linked against an interface library, not the real one."
    else:
        yield "What the sealed TIM-VX does", "Policy does not read the code of the vendor's libraries."


def _exactness(review: Review) -> Caveats:
    qualification = review.bundle.manifest.qualification
    if qualification.ran_on is None or review.bundle.graph.is_contract:
        return
    if qualification.unmodelled is None:
        yield "The chip's own rounding", "It was held to the oracle's ideal result, and not to the chip's arithmetic."
    elif qualification.unmodelled:
        yield "That every node is exact", f"It was held to {qualification.describe_reference(review.bundle.graph)}."
    elif "qualify" not in review.passed_on_hardware:
        yield (
            "That it is exact on hardware",
            "It equals the chip's reference on the vendor's simulator. That reference was measured there too.",
        )


def _results(review: Review) -> Caveats:
    qualification = review.bundle.manifest.qualification
    compared = [each.comparison for each in review.evidence if each.comparison]
    compared += [qualification.comparison] if qualification.comparison else []
    if tolerance := review.tolerance:
        allowed = f"The graph allows an error of {count(tolerance, 'code')} in every value."
        if compared and not review.gave_wrong_values:  # such a run records no comparison
            allowed += f" The largest seen is {max(each.largest_error for each in compared):,}."
        yield "Exact results", allowed
    if compared:
        frames = count(sum(each.frames for each in compared), "frame")
        yield "Results on other inputs", f"Its runs compared {frames} in all."
    if evaluation := review.evaluation:
        quality = f"Its evaluation computed {count(evaluation.samples, 'sample')} on the host, and approval ignores it."
    elif (source := review.bundle.graph.source) and source.fidelity:
        quality = f"No task's measure was taken. It is {source.fidelity.describe()}."
    else:
        quality = "No run judges that, and nothing has compared it with an original model."
    yield "The model's quality", quality


def _checking(review: Review) -> Caveats:
    for name, report in review.verified.reports.items():
        for result in report.results:
            if result.status == "waived":
                yield f"The rule {result.rule}, for {name}", f"It is waived: {result.note}"
    yield (
        "What policy cannot see",
        "It reads neither the NBG's commands nor the driver, and misses a program built to corrupt its own memory.",
    )
    yield "Who built and ran it", "The origin, the sealed run and the evidence are unsigned. You vouch for them."
