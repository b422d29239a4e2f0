"""JUnit's XML report, which CI servers show as a list of tests."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from xml.etree import ElementTree

_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


@dataclass(frozen=True)
class Case:
    """One query. The verdict "error" is for one that could not be asked."""

    name: str
    verdict: str
    seconds: float
    reason: str


def _printable(text: str) -> str:
    return _NOT_IN_XML.sub(lambda match: ascii(match[0])[1:-1], text)


def junit_report(suite: str, cases: Sequence[Case], expected: str, properties: Mapping[str, str]) -> bytes:
    """A case passes only with the `expected` verdict. One that is not decided fails, and is not skipped."""
    errors = sum(case.verdict == "error" for case in cases)
    failures = sum(case.verdict != expected for case in cases) - errors
    totals = {"tests": str(len(cases)), "failures": str(failures), "errors": str(errors)}
    totals["time"] = f"{sum(case.seconds for case in cases):.4f}"
    root = ElementTree.Element("testsuites", totals)
    parent = ElementTree.SubElement(root, "testsuite", totals, name=suite, skipped="0")
    listed = ElementTree.SubElement(parent, "properties")
    for name, value in {"expect": expected, **properties}.items():
        ElementTree.SubElement(listed, "property", name=name, value=value)
    for case in cases:
        element = ElementTree.SubElement(
            parent, "testcase", name=_printable(case.name), classname=suite, time=f"{case.seconds:.4f}"
        )
        text = _printable(f"{case.verdict}: {case.reason}")
        if case.verdict == expected:
            ElementTree.SubElement(element, "system-out").text = text
        else:
            kind = "error" if case.verdict == "error" else "failure"
            ElementTree.SubElement(element, kind, type=case.verdict, message=text).text = text
    ElementTree.indent(root)
    return ElementTree.tostring(root, "utf-8", xml_declaration=True) + b"\n"
