- id: opvet-lint
  name: opvet lint
  description: Find faults in autograd Functions and custom operators, without importing them.
  entry: opvet lint
  language: python
  # The linter needs no torch, which is several GB.
  additional_dependencies: [--no-deps, pathspec>=0.12]
  # A call in one file can break a backward in another, so each run reads the whole tree.
  args: [.]
  pass_filenames: false
  types: [python]
