"""Decide from a binary's bytes what it is and what it can do. It is never run."""

from npuseal.policy.document import Policy, parse_policy
from npuseal.policy.engine import check
from npuseal.policy.report import Report
from npuseal.policy.rule import Subject

__all__ = ["Policy", "Report", "Subject", "check", "parse_policy"]
