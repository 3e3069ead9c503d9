"""Ask of a bundle what `verify` and `approve` ask, and keep their answers."""

from dataclasses import dataclass
from pathlib import Path

from npuseal import files
from npuseal.bundle.evidence import Evidence, evidence_folder
from npuseal.bundle.seal import Bundle, open_bundle
from npuseal.bundle.verify import Verified, verify
from npuseal.conformance.evaluation import Evaluation
from npuseal.conformance.results import require_accepted
from npuseal.errors import RefusedError
from npuseal.execution.evidence import read_evidence
from npuseal.project import Project
from npuseal.publish.approve import approval_grounds
from npuseal.schema import validate


@dataclass(frozen=True)
class Refused:
    """It opens, and fails `verify`."""

    bundle: Bundle
    error: RefusedError


@dataclass(frozen=True)
class Review:
    verified: Verified
    evidence: tuple[Evidence, ...]  # of this bundle, oldest first
    strays: int  # files in its evidence folder that name another digest
    grounds: str  # on which `approve` would take it,
    obstacle: RefusedError | None  # or why it would not
    evaluation: Evaluation | None  # the newest

    @property
    def bundle(self) -> Bundle:
        return self.verified.bundle

    @property
    def reference(self) -> str:
        """What its runs are compared with."""
        if self.bundle.graph.is_contract:
            return "the importer's vectors"
        return "the chip's reference" if self.bundle.arithmetic else "the oracle"

    @property
    def tolerance(self) -> int:
        """The graph's own counts for nothing where every node has a rule."""
        arithmetic = self.bundle.arithmetic
        return 0 if arithmetic and not arithmetic.unmodelled else self.bundle.graph.tolerance

    @property
    def passed_on_hardware(self) -> set[str]:
        """The modes in which it did."""
        runs = (
            each for each in self.evidence if each.mode != "build" and (each.ran_on, each.verdict) == ("device", "pass")
        )
        modes: set[str] = {each.mode for each in runs if each.comparison or each.mode != "qualify"}
        return modes | {"qualify"} if any(each.shows_qualified_on_device for each in self.evidence) else modes

    @property
    def gave_wrong_values(self) -> bool:
        return any(each.verdict == "wrong" for each in self.evidence)

    @property
    def headline(self) -> str:
        if self.gave_wrong_values:
            return "Verified, but it gave WRONG VALUES"
        if "qualify" in self.passed_on_hardware:
            return "Verified, and qualified on hardware"
        if self.bundle.manifest.qualification.ran_on is None:
            return "Verified, but NOT QUALIFIED"
        if self.bundle.manifest.qualification.ran_on == "device":
            return "Verified, but NO RECORD shows the run on a device that it claims"
        return "Verified, and qualified on the simulator only"


def review(project: Project, path: Path) -> Review | Refused:
    bundle = open_bundle(files.read(path), str(path))
    try:
        verified = verify(bundle, project.target(bundle.manifest.target), project.policy)
    except RefusedError as error:
        return Refused(bundle, error)
    evidence = read_evidence(evidence_folder(path))
    own = tuple(each for each in evidence if each.bundle == bundle.digest)
    try:
        grounds, obstacle = approval_grounds(project, verified, own), None
        require_accepted("It has findings.", bundle.results, (), "--accept {0}")
    except RefusedError as error:
        grounds, obstacle = "", error
    found = [each.measurements | {"labels": each.summary.get("labels", "")} for each in own if each.mode == "evaluate"]
    evaluation = validate(Evaluation, found[-1], f"{evidence_folder(path)}: its newest evaluation") if found else None
    return Review(verified, own, len(evidence) - len(own), grounds, obstacle, evaluation)
