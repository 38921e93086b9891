workspace(name = "opvet")

load("//tools:workspace.bzl", "opvet_offline_rules", "opvet_repositories")
load("//tools/repositories:googletest.bzl", "googletest_repository")

opvet_offline_rules()

opvet_repositories()

googletest_repository(name = "googletest")
