"""Bytes in, a checked `Nbg` out: the container first, then its records, then the checksums."""

from npuseal.errors import InputError, RefusedError
from npuseal.nbg import checksums, records
from npuseal.nbg.container import DAMAGED, read_container
from npuseal.nbg.layout import V1_1E, Type
from npuseal.nbg.model import Nbg
from npuseal.schema import Bytes

MAGIC = b"VPMN"


def parse(data: Bytes, source: str) -> Nbg:
    """Raises InputError if `data` is no NBG at all, and RefusedError if anything is wrong with it."""
    nbg, refusal = examine(data, source)
    if refusal:
        raise refusal
    return nbg


def examine(data: Bytes, source: str) -> tuple[Nbg, RefusedError | None]:
    """As `parse`, but the refusal for a wrong CRC is returned, so that the file can still be described."""
    view = memoryview(data).cast("B")
    if view[:4] != MAGIC:
        found = repr(bytes(view[:4])) if view else "an empty file"
        raise InputError(
            f"{source}: expected an NBG, which begins with VPMN, found {found}",
            "Name a compiled graph; such files usually end in .nb.",
        )
    try:
        file = read_container(view)
        records.check_counts(file)
        records.check_pairs(file)
        records.check_operations(file)
        has_crc = file.version >= V1_1E
        mismatch = next(checksums.mismatches(file), None) if has_crc else None
        nbg = Nbg(
            version=file.version,
            product=file.product,
            network_name=records.read_network_name(file),
            stored_crc=checksums.stored_crc(file),
            crc_valid=mismatch is None if has_crc else None,
            inputs=records.read_tensors(file, Type.INPUTS, "input"),
            outputs=records.read_tensors(file, Type.OUTPUTS, "output"),
            layers=records.read_layers(file),
            layer_ids=tuple(number for (number,) in file.records(Type.LAYERS, "64xI")),
            is_simulation_mode=records.is_simulation_mode(file),
            pool_bytes=records.read_pool_bytes(file),
            sections=tuple(file.sections.values()),
            regions=file.regions,
        )
    except RefusedError as error:
        raise RefusedError(f"{source}: {error.message}", error.hint) from None
    if mismatch is None:
        return nbg, None
    what, stored, actual = mismatch
    return nbg, RefusedError(f"{source}: CRC of {what}: expected {stored:#010x}, found {actual:#010x}", DAMAGED)
