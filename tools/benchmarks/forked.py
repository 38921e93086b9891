"""Runs a default opvet.check in a forked child, so that a crash or a hang is a result."""

import importlib
import multiprocessing
import signal
import traceback
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch

import opvet
from tools.benchmarks.timing import cpu_seconds


@dataclass(frozen=True)
class Call:
    fn: Any
    args: Any  # A tuple, or a builder.
    kwargs: Mapping[str, Any] | None = None
    reference: Callable[..., Any] | None = None


@dataclass(frozen=True)
class Finding:
    severity: str
    code: str
    text: str


@dataclass(frozen=True)
class Outcome:
    findings: tuple[Finding, ...] = ()
    seconds: float = 0.0  # Of CPU time, with that of the check's own children.
    death: str | None = None  # Why there is no report.

    def codes(self, severity: str) -> set[str]:
        return {finding.code for finding in self.findings if finding.severity == severity}

    def __str__(self) -> str:
        if self.death:
            return f"died: {self.death.splitlines()[-1]}"
        return " ".join(sorted({f"{f.severity}[{f.code}]" for f in self.findings})) or "nothing"


def warm_up() -> None:
    """Pays for the imports and the extension once, ahead of the forks."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    importlib.import_module("torch._dynamo")
    opvet.check(torch.ops.aten.neg.default, (torch.ones(2),), raise_exception=False)


def check_in_child(make_call: Callable[[], Call], timeout: float) -> Outcome:
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=_check, args=(make_call, theirs))
    child.start()
    theirs.close()
    try:
        if not ours.poll(timeout):
            return Outcome(death=f"no report after {timeout:g} s")
        outcome: Outcome = ours.recv()
        return outcome
    except EOFError:
        child.join()
        status = child.exitcode or 0
        return Outcome(death=signal.strsignal(-status) if status < 0 else f"exit status {status}")
    finally:
        child.kill()
        child.join()
        ours.close()


def _check(make_call: Callable[[], Call], pipe: Connection) -> None:
    try:
        call = make_call()
        start = cpu_seconds()
        report = opvet.check(
            call.fn, call.args, call.kwargs, reference=call.reference, raise_exception=False
        )
        findings = tuple(Finding(f.severity, f.code, str(f)) for f in report.findings)
        pipe.send(Outcome(findings, cpu_seconds() - start))
    except Exception:
        pipe.send(Outcome(death=traceback.format_exc().strip()))
