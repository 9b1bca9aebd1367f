"""`pyfuse doctor`."""

import typer

from pyfuse.cli.terminal import say


def doctor() -> None:
    """Say which backend runs and why, and test it."""
    from importlib.metadata import version

    from pyfuse.inference.self_test import self_test
    from pyfuse.ops.diagnosis import diagnose

    say(f"{'versions':12} pyfuse {version('pyfuse')}, torch {version('torch')}")
    findings = diagnose()
    if all(finding.healthy for finding in findings):
        findings.append(self_test())
    for finding in findings:
        say(f"{finding.subject:12} {'' if finding.healthy else 'PROBLEM: '}{finding.text}")
    if not all(finding.healthy for finding in findings):
        raise typer.Exit(1)
