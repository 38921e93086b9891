"""The rules that other repositories load. See docs/bazel.md."""

load(":lint_test.bzl", _opvet_lint_test = "opvet_lint_test")
load(":operators.bzl", _opvet_operator_library = "opvet_operator_library")
load(":testing.bzl", _opvet_test = "opvet_test")

opvet_lint_test = _opvet_lint_test
opvet_operator_library = _opvet_operator_library
opvet_test = _opvet_test
