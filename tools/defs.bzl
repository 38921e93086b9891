"""The rules that other repositories load. See docs/bazel.md."""

load(":operators.bzl", _opvet_operator_library = "opvet_operator_library")
load(":testing.bzl", _opvet_test = "opvet_test")

opvet_operator_library = _opvet_operator_library
opvet_test = _opvet_test
