"""Policy files: which rules apply, with what values, and what is waived."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Annotated, Any, Literal

from pydantic import Field, StringConstraints

from npuseal.errors import InputError, unknown
from npuseal.policy.rule import Rule
from npuseal.policy.rules import RULES
from npuseal.schema import Bytes, Model, canonical, sha256, validate
from npuseal.text import load_toml


class Waiver(Model):
    rule: str
    reason: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
    only: str = ""  # covers just the findings whose message holds this text


class PolicyFile(Model):
    format: Literal[1] = 1
    extends: str | None = None
    rules: dict[str, dict[str, Any]] = Field(default={})
    since_format_2: dict[str, dict[str, Any]] = Field(default={})  # as `rules`, but not for a bundle of format 1
    since_format_3: dict[str, dict[str, Any]] = Field(default={})
    waivers: tuple[Waiver, ...] = ()


@dataclass(frozen=True)
class Policy:
    name: str
    rules: tuple[Rule, ...]
    waivers: tuple[Waiver, ...]
    earlier: tuple["Policy", ...] = ()  # for each format before the newest

    def for_format(self, bundle_format: int) -> "Policy":
        """Without what came with a later format. A stored approval's digest is of these rules."""
        return self.earlier[bundle_format - 1] if bundle_format <= len(self.earlier) else self

    @property
    def rule_ids(self) -> list[str]:
        return [rule.id for rule in self.rules]

    @property
    def digest(self) -> str:
        """Of what the policy demands, however its files are laid out or commented."""
        rules = {rule.id: rule.model_dump(mode="json") for rule in self.rules}
        return sha256(canonical({"rules": rules, "waivers": [waiver.model_dump() for waiver in self.waivers]}))


def parse_policy(chain: Sequence[tuple[str, Bytes]]) -> Policy:
    """`chain` is a policy's file, then the one that it extends, and so on."""
    files = [(source, validate(PolicyFile, load_toml(data, source), source)) for source, data in reversed(chain)]
    *earlier, policy = (_combine(files, PurePath(chain[0][0]).stem, bundle_format) for bundle_format in (1, 2, 3))
    if not policy.rules:
        raise InputError(
            f"{chain[0][0]}: it has no rules, so it could never fail", 'Add some, or extends = "hardening".'
        )
    return replace(policy, earlier=tuple(earlier))


def _combine(files: Sequence[tuple[str, PolicyFile]], name: str, bundle_format: int) -> Policy:
    rules: dict[str, Rule] = {}
    waivers: list[Waiver] = []
    for source, file in files:
        tables = (file.rules, file.since_format_2, file.since_format_3)[:bundle_format]
        for rule_id, values in (item for table in tables for item in table.items()):
            _require_known(rule_id, RULES, f"{source}: rules")
            inherited = rules[rule_id].model_dump(mode="json") if rule_id in rules else {}
            where = f"{source}: rules.{rule_id}"
            rules[rule_id] = validate(RULES[rule_id], _merge(inherited, values, where), where)
        for waiver in file.waivers:
            _require_known(waiver.rule, rules, f"{source}: waivers")
            waivers.append(waiver)
    return Policy(name, tuple(rules[each] for each in RULES if each in rules), tuple(waivers))


def _require_known(rule_id: str, known: dict[str, Any], where: str) -> None:
    if rule_id not in known:
        mistake = unknown("rule", rule_id, known)
        raise InputError(f"{where}: {mistake.message}", mistake.hint)


def _merge(inherited: dict[str, Any], values: dict[str, Any], where: str) -> dict[str, Any]:
    """A value replaces the inherited one; a list or a table under `add` is joined to it."""
    merged = inherited | values
    additions = merged.pop("add", {})
    for key, items in additions.items() if isinstance(additions, dict) else [("add", None)]:
        if isinstance(items, list) and isinstance(merged.get(key, []), list):
            merged[key] = [*merged.get(key, []), *items]
        elif isinstance(items, dict) and isinstance(merged.get(key, {}), dict):
            merged[key] = merged.get(key, {}) | items
        else:
            raise InputError(f'{where}: add: expected lists or tables, such as add.allowed = ["name"]')
    return merged
