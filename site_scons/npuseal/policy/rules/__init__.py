"""Every rule, by its stable id."""

from npuseal.policy.rule import Rule
from npuseal.policy.rules import behaviour, contents, hardening, linking, literals

RULES: dict[str, type[Rule]] = {
    member.id: member
    for module in (hardening, linking, literals, behaviour, contents)
    for member in vars(module).values()
    if isinstance(member, type) and issubclass(member, Rule) and hasattr(member, "id")
}
